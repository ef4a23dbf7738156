// What the tasks share: their graph, their progress and their results.
#pragma once

#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/group.h"
#include "worker/app/tasks/tasks.h"
#include "worker/app/train/progress.h"

namespace gradwire::app {

// Sets the graph that the flags name, with its weights. Does nothing if they name none.
absl::Status SetGraph(const TaskSettings& settings, Group& group);

// What went wrong in a step of training, as a failure and not as bad usage.
absl::Status AsDivergence(const absl::Status& status);

class TaskProgress {
 public:
  // The arguments outlive it.
  TaskProgress(const TaskSettings& settings, const Group& group)
      : settings_(settings), group_(group), progress_(settings.rounds) {}

  // kCancelled once the worker has been asked to stop.
  absl::Status Update(uint64_t round, double loss);

 private:
  const TaskSettings& settings_;
  const Group& group_;
  Progress progress_;
};

using TaskResults = std::vector<
    std::pair<std::string, std::variant<uint64_t, double, std::string, std::vector<double>>>>;

// Leaves the job, prints the numbers, and writes the summary with this worker's bytes.
absl::Status FinishTask(const TaskSettings& settings, Group& group, const TaskResults& results);

}  // namespace gradwire::app
