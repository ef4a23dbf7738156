// Keeps a rank's promise of the first weights. A thread of its own sends the server the pieces that
// it asks for, over a stream of its own, while the rank trains.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "common/rpc/silence.h"
#include "gradwire/v1/exchange.pb.h"
#include "worker/client/session/session.h"

namespace gradwire::client {

// Fills in a piece that has only its first_block and blocks. It runs on the supplier's thread.
using ReadPiece = std::function<absl::Status(v1::Piece&)>;

// A forked child must not destroy it.
class WeightsSupplier {
 public:
  // Goes on until the server needs nothing more or the session ends, through any failure: a rank
  // that waits for the weights hears from the server how far they are.
  WeightsSupplier(std::shared_ptr<Session> session, const v1::Open& open, ReadPiece read);
  ~WeightsSupplier();

 private:
  void Work();
  absl::Status SupplyOnOneStream(Deadline& lifetime);

  const std::shared_ptr<Session> session_;
  const ReadPiece read_;
  v1::SupplyRequest request_;
  SilenceLimit silence_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace gradwire::client
