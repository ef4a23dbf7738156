// How each command of gradwire-worker joins its job and takes its place in a run.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradwire/group.h"
#include "gradwire/runs.h"
#include "worker/app/data/portion.h"

namespace gradwire::app {

// A group that has not been closed by the time it is destroyed is that of a worker that has failed.
struct LeaveAsFailed {
  void operator()(Group* group) const;
};
using JoinedGroup = std::unique_ptr<Group, LeaveAsFailed>;

absl::StatusOr<JoinedGroup> JoinGroup(const GroupOptions& options);

// What a worker comes with.
struct Entrant {
  SiteData data;  // Without its division. The first sum is the number of examples.
  Split split = {};
  uint64_t seed = 0;
  // The other settings that define a run, in any form that stays the same, without its recipe.
  std::string settings;
  std::optional<bool> resume;
  // For a run that has the recipe `stored`, or for a new one.
  std::function<absl::StatusOr<TrainingOptions>(const std::optional<Recipe>& stored)> options;
};

struct Entry {
  TrainingOptions options;  // With which an optimizer stays in the run.
  EnteredRun run;
  Portion portion;

  // Whether the run may still lack its export's metadata, which is given before the first round.
  bool needs_metadata() const { return !run.recipe || !run.census; }
  // This worker's part of its site's examples, which have those labels. The portion follows it.
  absl::StatusOr<DataPart> TakePart(std::span<const int64_t> labels, uint64_t seed);
  // What each step gives as its examples, so that the sites weigh as they would in pooled data.
  std::optional<uint64_t> StepExamples(const Recipe& recipe, size_t batch_size) const;
};

// A recipe that contradicts the latest run's counts as other settings do.
absl::StatusOr<Entry> Enter(Group& group, const Entrant& entrant);

// The line for a worker that has nothing left to do.
std::string AlreadyFinishedText(const std::string& job, uint64_t rounds);

}  // namespace gradwire::app
