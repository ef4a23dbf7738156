// What the tasks share: their graph, their sums over all ranks, and their errors.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "gradwire/group.h"
#include "worker/app/tasks/tasks.h"

namespace gradwire::app {

// Sets the graph that the flags name, with its weights. Does nothing if they name none.
absl::Status SetGraph(const TaskSettings& settings, Group& group);

// Replaces `numbers` with their sum over all ranks. Unlike an all-reduce, it leaves nothing on the
// server that could count after a restart.
absl::Status SumOverRanks(Group& group, std::span<double> numbers);
absl::Status AwaitAllRanks(Group& group);
// This rank's `examples` as a share of the most that a rank has. Neighbours that weigh their losses
// by it minimise the loss of the pooled data.
absl::StatusOr<double> RelativeWeight(Group& group, uint64_t examples);

// What went wrong in a step of training, as a failure and not as bad usage.
absl::Status AsDivergence(const absl::Status& status);

}  // namespace gradwire::app
