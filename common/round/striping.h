// How an exchange's tensors are spread over shards. A large tensor is cut into stripes, of whole
// rows where it has enough, and these are dealt out in turn. So each shard gets an equal part of
// it, and of its hot rows. A small tensor is one stripe.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/codec/compressed_tensor.h"

namespace gradwire {

class Striping {
 public:
  // A run of entries that lies together in a tensor and in one shard's slice of it.
  struct Stripe {
    size_t shard;
    size_t begin;
    size_t begin_in_slice;
    size_t size;
  };

  // The result is stored with the slices, and must never change for a given layout and count.
  Striping(Layout whole, size_t shards);

  size_t shards() const { return slices_.size(); }
  const Layout& whole() const { return whole_; }
  // It has all the tensors, some of which may have no entries.
  const Layout& LayoutOf(size_t shard) const { return slices_[shard]; }
  // In the tensor's order.
  std::span<const Stripe> StripesOf(size_t tensor) const { return stripes_[tensor]; }

  // A slice for each shard.
  std::vector<CompressedTensor> Split(size_t tensor, const CompressedTensor& whole) const;
  // The reverse. Adding the result changes the same bits as adding each slice.
  CompressedTensor Join(size_t tensor, std::span<const CompressedTensor> slices) const;

  // The same for all tensors; slices are by shard and then by tensor.
  std::vector<std::vector<CompressedTensor>> SplitAll(
      std::span<const CompressedTensor> tensors) const;
  std::vector<CompressedTensor> JoinAll(std::vector<std::vector<CompressedTensor>> slices) const;

 private:
  CompressedTensor JoinDense(size_t tensor, std::span<const CompressedTensor> slices) const;

  Layout whole_;
  std::vector<Layout> slices_;
  std::vector<std::vector<Stripe>> stripes_;
};

// The payload of joined tensors. It has the length of EncodePayload's. Where that writes a sparse
// tensor as a dense one, this fills in -0, the only number whose addition changes no bit.
std::string EncodeJoined(std::span<const CompressedTensor> tensors, const Layout& layout,
                         bool with_contexts);

}  // namespace gradwire
