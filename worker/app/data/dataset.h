// A folder of labelled examples.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/runs.h"
#include "worker/app/data/array.h"
#include "worker/app/data/standardisation.h"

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
  Scaling scaling = Scaling::kWhole;
  Standardisation standardisation;

  // What the other sites need to know of the training set. It reads all of that.
  SiteData Describe() const;
  // Takes the run's number of classes, and its statistics. A run without a census has one mean and
  // one deviation, which are this site's own.
  absl::Status Adopt(const std::optional<Census>& census);

  // The standardised inputs and the labels of the examples at `indices`.
  void Fill(const Examples& from, std::span<const uint32_t> indices, std::span<float> inputs,
            std::span<int64_t> labels) const;
};

// Finds the four files by the words in their names; see docs/training.md. An empty `folder` means
// Fashion-MNIST. A table gets the scaling `of_tables`, and other inputs are scaled whole.
absl::StatusOr<Dataset> LoadDataset(const std::string& folder, Scaling of_tables);

}  // namespace gradwire::app
