// Tells, from samples of a model's parameters, what its user has done to them between steps.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/stored/v1/stored.pb.h"
#include "gradwire/training.h"
#include "worker/client/exchange/model_store.h"

namespace gradwire::client {

// Not thread-safe.
class EditWatch {
 public:
  using History = google::protobuf::RepeatedPtrField<stored::v1::WatchedTensor>;

  // How the model is being trained.
  struct Training {
    bool fused = false;
    bool rewound = false;  // Whether the user has just gone back to a checkpoint.
  };

  // What has happened since the last round, when the user finishes.
  struct Finish {
    uint64_t steps = 0;
    std::span<const std::optional<double>> rates;  // Set for the tensors that those have stepped.
    std::span<const size_t> touched;               // As in SampledChanges.
    bool with_buffers = false;
  };

  explicit EditWatch(History history = {}) : history_(std::move(history)) {}

  // Gives the tensors of a load: an edit that is larger than a step, and that the user does not
  // make all the time.
  std::vector<size_t> Note(const SampledChanges& changes, const Layout& layout, Training training);
  // The tensors that have been edited since the last step, however little.
  std::vector<size_t> EditedAt(const Finish& finish, Vectors& vectors, const Layout& layout) const;
  const History& history() const { return history_; }

 private:
  bool IsLoad(const stored::v1::WatchedTensor& tensor, double squared_size) const;

  History history_;
};

// Whether other weights have been loaded into a model that has taken no step. The slots that are
// `present` have a gradient.
bool HasOtherWeights(std::span<const Slot> model, ModelStore& store, const Layout& layout);

}  // namespace gradwire::client
