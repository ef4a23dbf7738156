// The tensors into which a worker's user has loaded values. Rounds leave them alone in the model,
// and each push names them. Once every rank's push does, the next round takes their values whole.
// If the others have loaded nothing, they are shared like any change.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "gradwire/stored/v1/stored.pb.h"
#include "gradwire/v1/exchange.pb.h"
#include "worker/client/exchange/model_store.h"

namespace gradwire::client {

// Not thread-safe.
class LoadedTensors {
 public:
  bool empty() const { return tensors_.empty(); }
  bool holds(size_t tensor) const { return tensors_.contains(tensor); }
  std::vector<uint32_t> list() const;

  // One that is `rewound` has the values of an earlier checkpoint, and gives them up if it is alone
  // with that. A tensor that is held, and has been stepped since, stays for one more replacement:
  // the one under way may have the earlier values, of this rank or of a slower one.
  void Hold(size_t tensor, bool rewound);
  void Clear() { *this = {}; }
  void CountStep();
  // Lets go of those that cannot be sent, so that the round refuses them as it does a bad step.
  void ReleaseNonFinite(ModelStore& store);

  // Names them in the push, or puts their values into its payload if the last result has asked for
  // those.
  void AddTo(v1::Push& head, Encoded& encoded, ModelStore& store, const Layout& layout);
  // Call with each result in turn, before it is applied.
  void Heed(const v1::Result& head, std::span<const CompressedTensor> result);
  // Call when a round has left the model as it is to be. Says whether the model now has changes
  // that are still to be shared.
  bool ReleaseDeclined(ModelStore& store);

  stored::v1::Loads Save() const;
  // Without `same_run`, the ranks vote on them anew.
  void Load(const stored::v1::Loads& saved, size_t tensors, bool same_run);

 private:
  enum class Stage : uint8_t { kLoaded, kNamed, kDeclined };
  struct Loaded {
    Stage stage = Stage::kLoaded;
    bool rewound = false;
    uint32_t reloads = 0;
    bool stepped = false;
  };

  std::map<size_t, Loaded> tensors_;
  std::vector<uint32_t> agreed_;  // As of the last result.
  uint64_t steps_ = 0;            // Since the latest load.
};

}  // namespace gradwire::client
