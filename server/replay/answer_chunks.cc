#include "server/replay/answer_chunks.h"

#include <algorithm>
#include <string>
#include <utility>

#include "common/base/bytes.h"
#include "common/experience/item_format.h"
#include "common/rpc/chunks.h"

namespace gradwire::server {

AnswerChunks::AnswerChunks(TableAnswer answer) : answer_(std::move(answer)) {
  uint64_t bytes = 0;
  for (const SharedBytes& item : answer_.items) {
    __builtin_prefetch(item->data());
    bytes += item->size();
    pieces_.push_back({pieces_.size(), *item, item->size()});
  }
  // Finding the patches means decoding, which only large items repay.
  if (bytes > 2 * kLeastBytesToShare * pieces_.size()) PutPatchesFirst();
  for (const Piece& piece : pieces_) {
    missing_bytes_ += (piece.length ? VarintBytes(*piece.length) : 0) + piece.bytes.size();
  }
}

void AnswerChunks::PutPatchesFirst() {
  std::vector<experience::Patches> patches;
  for (const SharedBytes& item : answer_.items) patches.push_back(experience::PatchesIn(*item));
  pieces_.clear();
  for (size_t medium = 0; medium < experience::kMedia.size(); ++medium) {
    uint64_t bytes = 0;
    for (size_t item = 0; item < patches.size(); ++item) {
      pieces_.push_back({item, patches[item].at(medium)});
      bytes += pieces_.back().bytes.size();
    }
    answer_.head.mutable_items()->add_patch_bytes(bytes);
  }
  for (size_t item = 0; item < patches.size(); ++item) {
    std::string_view rest = *answer_.items[item];
    uint64_t length = rest.size();
    const size_t first = pieces_.size();
    std::ranges::sort(patches[item], {}, [](std::string_view cut) { return cut.begin(); });
    for (std::string_view cut : patches[item]) {
      if (cut.empty()) continue;
      pieces_.push_back({item, {rest.begin(), cut.begin()}});
      rest = {cut.end(), rest.end()};
      length -= cut.size();
    }
    pieces_.push_back({item, rest});
    pieces_[first].length = length;
  }
}

std::optional<v1::UseResponse> AnswerChunks::Next() {
  if (started_ && missing_bytes_ == 0) return std::nullopt;
  const size_t wanted = std::min<uint64_t>(missing_bytes_, kChunkBytes);
  absl::Cord data;
  std::string copied;  // It follows `data`.
  while (data.size() + copied.size() < wanted) {
    Piece& piece = pieces_[next_piece_];
    const std::string_view part = piece.bytes.substr(0, wanted - data.size() - copied.size());
    if (const auto length = std::exchange(piece.length, std::nullopt)) {
      AppendVarint(*length, copied);
    }
    if (part.size() < kLeastBytesToShare) {
      copied.append(part);
    } else {
      data.Append(copied);
      copied.clear();
      data.Append(CordOf(answer_.items[piece.item], part));
    }
    piece.bytes.remove_prefix(part.size());
    if (piece.bytes.empty()) ++next_piece_;
  }
  const SharedBytes last = Share(std::move(copied));
  data.Append(CordOf(last, *last));
  missing_bytes_ -= data.size();
  v1::UseResponse chunk = started_ ? v1::UseResponse() : std::move(answer_.head);
  chunk.set_data(data);
  if (!std::exchange(started_, true)) chunk.set_more_bytes(missing_bytes_);
  return chunk;
}

}  // namespace gradwire::server
