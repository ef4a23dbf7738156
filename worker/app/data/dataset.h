// A folder of labelled examples.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/app/data/array.h"

namespace gradwire::app {

inline constexpr int64_t kMaxClasses = 100'000;

struct Examples {
  Array inputs;
  std::vector<int64_t> labels;

  size_t size() const { return labels.size(); }
  std::span<const int64_t> example_shape() const { return std::span(inputs.shape).subspan(1); }
  size_t features() const { return inputs.size() / size(); }
};

struct Dataset {
  Examples train;
  Examples test;
  int64_t classes = 0;
  // Of all training inputs together. Models see (input - mean) / deviation.
  float mean = 0;
  float deviation = 1;

  // The standardised inputs and the labels of the examples at `indices`.
  void Fill(const Examples& from, std::span<const uint32_t> indices, std::span<float> inputs,
            std::span<int64_t> labels) const;
};

// Finds the four files by the words in their names; see docs/training.md. An empty `folder` means
// Fashion-MNIST.
absl::StatusOr<Dataset> LoadDataset(const std::string& folder);

}  // namespace gradwire::app
