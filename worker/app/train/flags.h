// The flags of `gradwire-worker train`, and the defaults that depend on other flags.
#pragma once

#include <optional>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/status/statusor.h"
#include "worker/app/train/settings.h"

namespace gradwire::app {

// `command` keeps pointers into this object.
class TrainFlags {
 public:
  explicit TrainFlags(CLI::App& command);
  TrainFlags(const TrainFlags&) = delete;
  TrainFlags& operator=(const TrainFlags&) = delete;

  // After parsing. Bad usage gives kInvalidArgument.
  absl::StatusOr<TrainSettings> Resolve() const;

 private:
  void AddJobFlags(CLI::App& command);
  void AddLearningFlags(CLI::App& command);
  void AddCompressionFlags(CLI::App& command);
  void AddRecipeFlags(CLI::App& command);
  absl::StatusOr<TrainingOptions> ResolveCompression() const;
  absl::StatusOr<TrainingOptions> ResolveRecipe() const;
  absl::Status ResolveLength(TrainSettings& settings) const;

  const CLI::App& command_;
  std::string recipe_;
  Auto auto_;
  TrainSettings settings_;
  std::string token_file_;
  std::string split_ = "iid";
  std::string compressor_ = "stc";
  std::string down_compressor_;
  std::string aggregation_;
  std::optional<double> density_;
  std::optional<double> down_density_;
  std::optional<int64_t> warmup_rounds_;
  std::optional<double> learning_rate_;
  std::optional<double> momentum_;
  std::optional<uint64_t> decay_rounds_;
};

}  // namespace gradwire::app
