// The start that the tasks on a data set share.
#pragma once

#include <memory>
#include <utility>

#include "absl/status/status_macros.h"
#include "worker/app/tasks/task_support.h"
#include "worker/app/train/batches.h"

namespace gradwire::app {

struct DataTask {
  Dataset data;
  std::unique_ptr<Group> group;
  DataPart part;
  size_t batch_size;

  // Also seeds LibTorch, alike on all ranks.
  static absl::StatusOr<DataTask> Start(const TaskSettings& settings) {
    ABSL_ASSIGN_OR_RETURN(Dataset data, LoadDataset(settings.data));
    torch::set_num_threads(settings.threads);
    torch::manual_seed(settings.seed);
    ABSL_ASSIGN_OR_RETURN(auto group, Group::Connect(settings.group));
    ABSL_ASSIGN_OR_RETURN(DataPart part,
                          DataPart::Create(data.train.labels, settings.split, group->rank(),
                                           group->world_size(), settings.seed));
    return DataTask{std::move(data), std::move(group), std::move(part), settings.batch_size};
  }

  int64_t features() const { return static_cast<int64_t>(data.train.features()); }
  std::pair<torch::Tensor, torch::Tensor> Batch(uint64_t step) {
    return LoadBatch(data, data.train, part.Batch(step, batch_size));
  }
};

}  // namespace gradwire::app
