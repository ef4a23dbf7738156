// How a device lays out its vectors. Tensors of about one size are the rows of a matrix, a piece,
// and are padded with zeros to its width. One operation then serves all of them, also where it sums
// or selects for each, and the memory that it needs is bounded by the size of a piece.
#pragma once

#include <vector>

#include "worker/client/device/device.h"

namespace gradwire::client {

class Pieces {
 public:
  struct Piece {
    std::vector<size_t> tensors;
    size_t width = 0;
  };
  // Neighbouring rows of one piece.
  struct Rows {
    size_t piece = 0;
    size_t first = 0;
    size_t end = 0;
  };

  // A tensor without entries is in none.
  Pieces(const Layout& layout, const Geometry& geometry);

  const std::vector<Piece>& all() const { return pieces_; }
  // The tensor's row, which is empty if it has none.
  Rows RowOf(size_t tensor) const { return rows_[tensor]; }
  // As few as cover these tensors.
  std::vector<Rows> RowsOf(Places places) const;
  Places TensorsIn(Rows rows) const {
    return Places(pieces_[rows.piece].tensors).subspan(rows.first, rows.end - rows.first);
  }

 private:
  std::vector<Piece> pieces_;
  std::vector<Rows> rows_;
};

}  // namespace gradwire::client
