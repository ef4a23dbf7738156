// Cuts an answer into chunks straight from the table's items, which are never joined.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "server/replay/table_host.h"

namespace gradwire::server {

class AnswerChunks {
 public:
  explicit AnswerChunks(TableAnswer answer);

  // Gives the chunks in turn, and then nothing.
  std::optional<v1::UseResponse> Next();

 private:
  // Part of an item, and the length that goes before it if it is the item's first.
  struct Piece {
    size_t item;
    std::string_view bytes;
    std::optional<uint64_t> length = std::nullopt;
  };

  void PutPatchesFirst();

  TableAnswer answer_;
  std::vector<Piece> pieces_;
  size_t next_piece_ = 0;
  uint64_t missing_bytes_ = 0;
  bool started_ = false;
};

}  // namespace gradwire::server
