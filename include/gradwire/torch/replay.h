// The replay buffer for LibTorch programs.
//
//   auto buffer = gradwire::ReplayBuffer::Open(*group, "rollouts").value();
//   gradwire::Append(*buffer, {.tensors = {{"sequences", tokens}}}).value();
//   gradwire::Batch batch = gradwire::ToBatch(buffer->Sample().value().batch);
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "gradwire/replay.h"

namespace gradwire {

// A batch or an item, with the fields of docs/replay.md. Each name is in one of the maps.
struct Batch {
  std::map<std::string, at::Tensor> tensors = {};
  // Fields with a tensor an item: those of packed batches, and grids given as a list.
  std::map<std::string, std::vector<at::Tensor>> lists = {};
  std::map<std::string, at::Tensor> info = {};
  // Everything else, such as text and bytes.
  experience::Experience other = {};
};

// ReplayBuffer::Append, for tensors on any device and with any strides.
absl::StatusOr<uint64_t> Append(ReplayBuffer& buffer, const Batch& batch,
                                std::span<const double> priorities = {});
absl::StatusOr<uint64_t> AppendGroups(ReplayBuffer& buffer, const Batch& batch,
                                      const AppendOptions& options);

// Takes over a result of ReplayBuffer. On the CPU nothing is copied.
Batch ToBatch(const experience::Experience& result, at::Device device = at::kCPU);

// Makes a batch of items, as a sample of that buffer would be.
absl::StatusOr<Batch> Collate(const ReplayBuffer& buffer, std::span<const Batch> items,
                              at::Device device = at::kCPU);

}  // namespace gradwire
