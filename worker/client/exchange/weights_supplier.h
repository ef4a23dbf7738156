// Keeps a rank's promise of the first weights. It sends the server the pieces that it asks for,
// over a stream of its own.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "common/rpc/silence.h"
#include "gradwire/v1/exchange.pb.h"
#include "worker/client/session/session.h"

namespace gradwire::client {

// Fills in a piece that has only its first_block and blocks.
using ReadPiece = std::function<absl::Status(v1::Piece&)>;

class Supplier {
 public:
  virtual ~Supplier() = default;
  // Supplies in the background, until the server needs nothing more or the session ends, through
  // any failure: a rank that waits for the weights hears from the server how far they are.
  virtual void Begin() = 0;
  virtual bool done() const = 0;
  // The same on the caller's thread, with the session's timeout.
  virtual absl::Status Run() = 0;
};

// A forked child must not destroy it.
class WeightsSupplier : public Supplier {
 public:
  WeightsSupplier(std::shared_ptr<Session> session, const v1::Open& open, ReadPiece read);
  ~WeightsSupplier() override;

  void Begin() override { thread_ = std::thread(&WeightsSupplier::Work, this); }
  bool done() const override { return done_; }
  absl::Status Run() override;

 private:
  void Work();
  absl::Status SupplyOnOneStream(Deadline& lifetime);

  const std::shared_ptr<Session> session_;
  const ReadPiece read_;
  v1::SupplyRequest request_;
  SilenceLimit silence_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> done_ = false;
  bool in_foreground_ = false;  // The ranks that wait for this one are then told of its progress.
  uint64_t sent_bytes_ = 0;
  std::thread thread_;
};

}  // namespace gradwire::client
