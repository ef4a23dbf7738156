// One worker's part in a task: its place in the job, its progress and its results.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "worker/app/run/entry.h"
#include "worker/app/tasks/roll_call.h"
#include "worker/app/tasks/tasks.h"
#include "worker/app/train/progress.h"

namespace gradwire::app {

using TaskResults = std::vector<
    std::pair<std::string, std::variant<uint64_t, double, std::string, std::vector<double>>>>;

class TaskRun {
 public:
  // `settings` outlives it.
  explicit TaskRun(const TaskSettings& settings);
  TaskRun(const TaskRun&) = delete;
  TaskRun& operator=(const TaskRun&) = delete;

  absl::Status Join();
  // After that. The first of the data's sums is its number of examples.
  absl::Status Enter(SiteData data);

  Group& group() { return *group_; }
  Entry& entry() { return entry_; }
  const Entry& entry() const { return entry_; }

  // For a task whose ranks must make the same calls in the same order. `attempt` starts those with
  // AnswerRollCall. When a restarted worker calls the roll, its waits fail, and it runs again with
  // another group().
  absl::Status KeepInStep(absl::FunctionRef<absl::Status()> attempt);
  absl::Status AnswerRollCall() { return roll_call_.Answer(*group_); }

  // kCancelled once the worker has been asked to stop, or to answer a roll call.
  absl::Status NoteStep(uint64_t round, double loss);
  // Tells the user, if the job has had its `rounds` before this worker's first step.
  bool AlreadyFinished(uint64_t rounds) const;
  // Leaves the job, prints the numbers, and writes the summary with this worker's bytes.
  absl::Status Finish(const TaskResults& results);

 private:
  struct Bytes {
    uint64_t up = 0;
    uint64_t down = 0;
    uint64_t dense = 0;
    uint64_t replay = 0;
    uint64_t routing = 0;
  };

  Bytes BytesSoFar() const;

  const TaskSettings& settings_;
  GroupOptions options_;
  RollCall roll_call_;
  JoinedGroup group_;
  Entrant entrant_;
  Entry entry_;
  Progress progress_;
  Bytes earlier_;  // Of the groups before this one.
};

}  // namespace gradwire::app
