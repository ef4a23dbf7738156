// A worker's promise of the first weights, which lets rounds begin before those have travelled.
#pragma once

#include <functional>
#include <memory>

#include "worker/client/exchange/model_store.h"
#include "worker/client/exchange/weights_supplier.h"

namespace gradwire::client {

using MakeSupplier = std::function<std::unique_ptr<Supplier>(const v1::Open&, ReadPiece)>;

// Not thread-safe.
class WeightsPromise {
 public:
  // The references outlive it. Without `make_supplier`, nothing is promised.
  WeightsPromise(const ExchangeSpec& spec, ModelStore& store, MakeSupplier make_supplier)
      : spec_(spec), store_(store), make_supplier_(std::move(make_supplier)) {}

  // Whether first weights go in pieces. Otherwise they go whole, before the first round.
  bool applies() const;
  // Supplies the store's weights, which are those of `version`.
  absl::Status Keep(const v1::Open& open, uint64_t version);
  // Whether a sharded site's last Keep has failed, for it has no thread to try again.
  bool broke_off() const { return broke_off_; }
  void Withdraw() { supplier_.reset(); }
  void FreeIfKept() {
    if (supplier_ && supplier_->done()) Withdraw();
  }

 private:
  const ExchangeSpec& spec_;
  ModelStore& store_;
  const MakeSupplier make_supplier_;
  std::unique_ptr<Supplier> supplier_;
  bool broke_off_ = false;
};

}  // namespace gradwire::client
