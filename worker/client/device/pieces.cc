#include "worker/client/device/pieces.h"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace gradwire::client {

Pieces::Pieces(const Layout& layout, const Geometry& geometry) : rows_(layout.size()) {
  std::vector<size_t> widths(layout.size());
  std::vector<std::vector<bool>> answering(layout.size());
  for (const std::vector<Span>& spans : geometry.spans) {
    for (size_t i = 0; i < layout.size(); ++i) {
      widths[i] = std::max(widths[i], spans[i].size);
      answering[i].push_back(spans[i].answers);
    }
  }
  // Fewer pieces take fewer operations, and more memory: for the work on one, and for its padding.
  const size_t total = std::accumulate(widths.begin(), widths.end(), size_t{0});
  const size_t most_entries =
      std::clamp<size_t>(total / 3, 1 << 22, 1 << (geometry.offload ? 24 : 27));
  const size_t most_padding = std::min<size_t>(total / 24, 1 << 21);

  // Only the pieces of what trains get a residual.
  const auto kind = [&](size_t i) {
    return std::tie(geometry.kinds[i], layout[i].dtype, layout[i].role, layout[i].trained,
                    answering[i]);
  };
  std::vector<size_t> order = PlacesWhere(layout, [&](size_t i) { return widths[i] > 0; });
  std::ranges::stable_sort(order, [&](size_t a, size_t b) {
    return kind(a) != kind(b) ? kind(a) < kind(b) : widths[a] > widths[b];
  });
  size_t padding = 0;
  for (const size_t i : order) {
    const Piece* const last = pieces_.empty() ? nullptr : &pieces_.back();
    if (last != nullptr && kind(last->tensors[0]) == kind(i) &&
        (last->tensors.size() + 1) * last->width <= most_entries &&
        padding + last->width - widths[i] <= most_padding) {
      padding += last->width - widths[i];
    } else {
      pieces_.push_back({{}, widths[i]});
      padding = 0;
    }
    std::vector<size_t>& tensors = pieces_.back().tensors;
    rows_[i] = {pieces_.size() - 1, tensors.size(), tensors.size() + 1};
    tensors.push_back(i);
  }
}

std::vector<Pieces::Rows> Pieces::RowsOf(Places places) const {
  std::vector<Rows> single;
  for (const size_t i : places) {
    if (rows_[i].end > 0) single.push_back(rows_[i]);
  }
  std::ranges::sort(single, {}, [](const Rows& row) { return std::pair(row.piece, row.first); });
  std::vector<Rows> joined;
  for (const Rows& row : single) {
    if (!joined.empty() && joined.back().piece == row.piece && joined.back().end == row.first) {
      joined.back().end = row.end;
    } else {
      joined.push_back(row);
    }
  }
  return joined;
}

}  // namespace gradwire::client
