#include "worker/client/device/device_link.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/log/check.h"
#include "common/tensor/kernels.h"

namespace gradwire::client {

class DeviceLink::Answers {
 public:
  explicit Answers(std::vector<std::string> bytes)
      : bytes_(std::move(bytes)), taken_(bytes_.size()) {}

  TensorView Take(size_t process, size_t count, DType dtype) {
    const size_t begin =
        std::exchange(taken_.at(process), taken_.at(process) + count * ByteWidth(dtype));
    CHECK_LE(taken_[process], bytes_[process].size());
    return {bytes_[process].data() + begin, count, dtype};
  }

 private:
  std::vector<std::string> bytes_;
  std::vector<size_t> taken_;
};

DeviceLink::DeviceLink(const Layout& layout, std::unique_ptr<Device> device)
    : layout_(layout), device_(std::move(device)), pieces_(layout, device_->geometry()) {
  for (size_t number = 0; const auto& [tensors, width] : pieces_.all()) {
    Order& order = Give(Operation::kArrange, {number++, 0, tensors.size()}, Vector::kModel);
    order.count = width;
    order.entries.assign(processes(), {{tensors.begin(), tensors.end()}});
  }
  Flush();
}

DType DeviceLink::TypeOf(size_t tensor, Vector vector) const {
  const DType held = HeldAs(layout_[tensor].dtype);
  const bool differs = (vector == Vector::kChange || vector == kDeparture) && !IsFloat(held);
  return vector.held && !differs ? held : DType::kFloat32;
}

std::vector<size_t> DeviceLink::HoldersOf(size_t tensor) const {
  std::vector<size_t> holders;
  for (size_t process = 0; process < processes(); ++process) {
    if (SpanOf(process, tensor).answers) holders.push_back(process);
  }
  std::ranges::stable_sort(holders, {},
                           [&](size_t process) { return SpanOf(process, tensor).begin; });
  return holders;
}

DeviceLink::Answers DeviceLink::Run() {
  return Answers(orders_.empty() ? std::vector<std::string>()
                                 : device_->Run(std::exchange(orders_, {})));
}

void DeviceLink::Flush() { Run(); }

Order& DeviceLink::Give(Operation operation, Pieces::Rows rows, Vector to) {
  const DType dtype = TypeOf(pieces_.all()[rows.piece].tensors[0], to);
  return orders_.emplace_back(Order{operation, rows.piece, rows.first, rows.end, to, dtype});
}

std::pair<size_t, size_t> DeviceLink::Held(size_t process, const Listed& list) const {
  const Span& span = SpanOf(process, list.tensor);
  const auto place = [&](size_t index) {
    return static_cast<size_t>(std::ranges::lower_bound(list.indices, index) -
                               list.indices.begin());
  };
  return {place(span.begin), place(span.begin + span.size)};
}

template <typename List>
std::vector<std::vector<List*>> DeviceLink::ByPiece(std::span<List> lists) const {
  std::vector<std::vector<List*>> pieces(pieces_.all().size());
  for (List& list : lists) pieces[pieces_.RowOf(list.tensor).piece].push_back(&list);
  for (std::vector<List*>& piece : pieces)
    std::ranges::sort(piece, {}, [&](List* list) { return pieces_.RowOf(list->tensor).first; });
  return pieces;
}

void DeviceLink::GiveListed(Operation operation, Vector to, std::span<const Listed> lists,
                            std::span<const Term> terms, bool every_piece) {
  const auto pieces = ByPiece(lists);
  for (size_t piece = 0; piece < pieces.size(); ++piece) {
    if (pieces[piece].empty() && !every_piece) continue;
    const auto& [tensors, width] = pieces_.all()[piece];
    Order& order = Give(operation, {piece, 0, tensors.size()}, to);
    order.terms.assign(terms.begin(), terms.end());
    for (size_t process = 0; process < processes(); ++process) {
      auto& [indices, values] = order.entries.emplace_back();
      for (const Listed* list : pieces[piece]) {
        const auto [first, end] = Held(process, *list);
        const size_t row = pieces_.RowOf(list->tensor).first * width;
        for (size_t n = first; n < end; ++n)
          indices.push_back(
              static_cast<int64_t>(row + list->indices[n] - SpanOf(process, list->tensor).begin));
        if (list->values.size() > 0)
          values.append(list->values.view().Slice(first, end - first).bytes());
      }
    }
  }
}

// No process of a site may need room for more of the model than one tensor.
std::vector<std::vector<Pieces::Rows>> DeviceLink::BatchesOf(Places places) const {
  const size_t most_entries = processes() > 1 ? 1 << 18 : 1 << 22;
  std::vector<std::vector<Pieces::Rows>> batches;
  size_t room = 0;
  for (const Pieces::Rows run : pieces_.RowsOf(places)) {
    const size_t entries = processes() * WidthOf(run);
    for (size_t first = run.first; first < run.end;) {
      if (room < entries) {
        batches.emplace_back();
        room = std::max(most_entries, entries);
      }
      const size_t rows = std::min(run.end - first, room / entries);
      batches.back().push_back({run.piece, first, first + rows});
      first += rows;
      room -= rows * entries;
    }
  }
  return batches;
}

void DeviceLink::GiveWhole(Operation operation, Vector to, Places places,
                           absl::FunctionRef<Tensor(size_t tensor)> values) {
  for (const std::vector<Pieces::Rows>& batch : BatchesOf(places)) {
    for (const Pieces::Rows rows : batch) {
      Order& order = Give(operation, rows, to);
      order.entries.resize(processes());
      for (const size_t i : pieces_.TensorsIn(rows)) {
        const Tensor whole = values(i);
        for (size_t process = 0; process < processes(); ++process) {
          const Span& span = SpanOf(process, i);
          order.entries[process]
              .values.append(whole.view().Slice(span.begin, span.size).bytes())
              .append((WidthOf(rows) - span.size) * ByteWidth(order.dtype), '\0');
        }
      }
    }
    Flush();
  }
}

void DeviceLink::Gather(Vector vector, std::span<Listed> lists) {
  GiveListed(Operation::kGather, vector, lists);
  Answers answers = Run();
  for (const std::vector<Listed*>& piece : ByPiece(lists)) {
    for (Listed* list : piece) {
      list->values = {list->indices.size(), TypeOf(list->tensor, vector)};
      const MutableTensorView values = list->values.mutable_view();
      for (const size_t process : HoldersOf(list->tensor)) {
        const auto [first, end] = Held(process, *list);
        Convert(answers.Take(process, end - first, values.dtype), values.Slice(first, end - first));
      }
    }
  }
}

std::vector<std::vector<double>> DeviceLink::Measure(Operation operation, Places places,
                                                     Vector vector) {
  const std::vector<Pieces::Rows> runs = pieces_.RowsOf(places);
  for (const Pieces::Rows rows : runs) Give(operation, rows, vector);
  Answers answers = Run();
  std::vector<std::vector<double>> measures(layout_.size());
  for (const Pieces::Rows rows : runs) {
    for (const size_t i : pieces_.TensorsIn(rows)) {
      const DType dtype = operation == Operation::kNorm ? DType::kFloat64 : TypeOf(i, vector);
      for (const size_t process : HoldersOf(i))
        Convert(answers.Take(process, 1, dtype), MutableView({&measures[i].emplace_back(), 1}));
    }
  }
  return measures;
}

void DeviceLink::Read(Places places, Vector vector,
                      absl::FunctionRef<void(size_t tensor, Tensor)> visit) {
  for (const size_t i : places) {
    if (layout_[i].size() == 0) visit(i, {0, TypeOf(i, vector)});
  }
  // A row by itself comes without its padding.
  const auto columns = [&](size_t process, Pieces::Rows rows) {
    const Places tensors = pieces_.TensorsIn(rows);
    return tensors.size() == 1 ? SpanOf(process, tensors[0]).size : WidthOf(rows);
  };
  for (const std::vector<Pieces::Rows>& batch : BatchesOf(places)) {
    for (const Pieces::Rows rows : batch) {
      Order& order = Give(Operation::kRead, rows, vector);
      for (size_t process = 0; process < processes(); ++process)
        order.entries.push_back({{0, static_cast<int64_t>(columns(process, rows))}});
    }
    Answers answers = Run();
    for (const Pieces::Rows rows : batch) {
      for (const size_t i : pieces_.TensorsIn(rows)) {
        Tensor whole(layout_[i].size(), TypeOf(i, vector));
        for (const size_t process : HoldersOf(i)) {
          const Span& span = SpanOf(process, i);
          Convert(
              answers.Take(process, columns(process, rows), TypeOf(i, vector)).Slice(0, span.size),
              whole.mutable_view().Slice(span.begin, span.size));
        }
        visit(i, std::move(whole));
      }
    }
  }
}

Tensor DeviceLink::ReadStretch(size_t tensor, Vector vector, size_t begin, size_t count) {
  Tensor stretch(count, TypeOf(tensor, vector));
  if (count == 0) return stretch;
  const auto column = [&](size_t process, size_t index) {
    const Span& span = SpanOf(process, tensor);
    return std::clamp(index, span.begin, span.begin + span.size) - span.begin;
  };
  Order& order = Give(Operation::kRead, pieces_.RowOf(tensor), vector);
  for (size_t process = 0; process < processes(); ++process) {
    order.entries.push_back({{static_cast<int64_t>(column(process, begin)),
                              static_cast<int64_t>(column(process, begin + count))}});
  }
  Answers answers = Run();
  for (size_t filled = 0; const size_t process : HoldersOf(tensor)) {
    const size_t held = column(process, begin + count) - column(process, begin);
    Convert(answers.Take(process, held, stretch.view().dtype),
            stretch.mutable_view().Slice(filled, held));
    filled += held;
  }
  return stretch;
}

std::vector<SparseForm> DeviceLink::Largest(Places places, std::span<const size_t> asked) {
  const std::vector<Pieces::Rows> runs = pieces_.RowsOf(places);
  std::vector<size_t> counts;
  for (const Pieces::Rows rows : runs) {
    size_t most = 0;
    for (const size_t i : pieces_.TensorsIn(rows)) most = std::max(most, asked[i]);
    Give(Operation::kSelect, rows, Vector::kResidual).count =
        counts.emplace_back(std::min(most, WidthOf(rows)));
  }
  Answers answers = Run();
  std::vector<SparseForm> largest(layout_.size());
  for (size_t run = 0; run < runs.size(); ++run) {
    const Places tensors = pieces_.TensorsIn(runs[run]);
    const size_t count = counts[run];
    std::vector<std::vector<uint64_t>> keys(
        tensors.size());  // An index above the bits of its value.
    for (const size_t process : HoldersOf(tensors[0])) {
      const char* columns =
          answers.Take(process, tensors.size() * count, DType::kInt64).bytes().data();
      const char* values =
          answers.Take(process, tensors.size() * count, DType::kFloat32).bytes().data();
      for (size_t n = 0; n < tensors.size() * count; ++n) {
        uint64_t column = 0;
        uint32_t bits = 0;
        std::memcpy(&column, columns + n * sizeof(column), sizeof(column));
        std::memcpy(&bits, values + n * sizeof(bits), sizeof(bits));
        // Zeros are never sent, and the padding is among them.
        if (bits << 1 != 0)
          keys[n / count].push_back((SpanOf(process, tensors[n / count]).begin + column) << 32 |
                                    bits);
      }
    }
    for (size_t row = 0; row < tensors.size(); ++row) {
      kernels::SortAscending(keys[row]);
      for (const uint64_t key : std::exchange(keys[row], {})) {
        largest[tensors[row]].indices.push_back(static_cast<uint32_t>(key >> 32));
        largest[tensors[row]].values.push_back(std::bit_cast<float>(static_cast<uint32_t>(key)));
      }
    }
  }
  return largest;
}

}  // namespace gradwire::client
