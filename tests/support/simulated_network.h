// The real state machines of both ends, joined chunk by chunk by a network that the test drives.
// Workers run their real, blocking calls on threads, of which only one runs at a time, so a seed
// decides everything.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <semaphore>
#include <thread>
#include <utility>

#include "common/rpc/sharded_conversation.h"
#include "server/exchange/coordinator.h"
#include "tests/support/simulated_shards.h"
#include "worker/client/exchange/transport.h"
#include "worker/client/exchange/weights_supplier.h"

namespace gradwire::simulation {

// Runs `body` in turns with the thread that calls Resume.
class Fiber {
 public:
  explicit Fiber(std::function<void()> body)
      : thread_([this, body = std::move(body)] {
          run_.acquire();
          body();
          finished_ = true;
          yielded_.release();
        }) {}

  bool finished() const { return finished_; }
  void Resume() {
    run_.release();
    yielded_.acquire();
  }
  void Yield() {
    yielded_.release();
    run_.acquire();
  }

 private:
  std::binary_semaphore run_{0};
  std::binary_semaphore yielded_{0};
  bool finished_ = false;
  std::jthread thread_;
};

// One stream, with the chunks that are on their way.
struct Wire : server::Peer {
  void Send(server::Reply reply) override {
    Splitter chunks(std::move(reply.message));
    while (!chunks.done() && !swallows) down.push_back(chunks.Next(ChunkSizer::kLeastBytes / 2));
  }
  void Fail(const absl::Status& status) override { failure = status; }

  std::deque<v1::RunRequest> up;
  std::deque<v1::RunResponse> down;
  absl::Status failure;
  bool abandoned = false;  // By the worker. What it had sent may still arrive.
  bool swallows = false;   // A black hole: nothing passes, and neither end is told.
};

class SimulatedTransport : public client::Transport {
 public:
  // `slot` points to the transport for as long as it lives.
  SimulatedTransport(client::RoundClient& client, Fiber& fiber, SimulatedTransport*& slot)
      : client_(client),
        sharded_(client),
        transfers_(sharded_, absl::Minutes(1), absl::Seconds(10)),
        fiber_(fiber),
        slot_(slot) {
    slot_ = this;
  }
  ~SimulatedTransport() override {
    Drop(false);
    slot_ = nullptr;
  }

  void Begin() override { moving_ = true; }
  absl::Status Poll() override { return absl::OkStatus(); }
  bool done() override { return !active(); }
  absl::Status Wait() override {
    for (moving_ = waiting_ = true; blocked();) fiber_.Yield();
    moving_ = waiting_ = false;
    absl::Status status = std::exchange(failure_, absl::OkStatus());
    if (!status.ok()) Drop(false);
    return status;
  }
  void Pause() override { moving_ = false; }
  void Disconnect() override {
    Pause();
    Drop(false);
  }
  absl::Status Check() const override { return absl::OkStatus(); }
  void Tell(std::string_view /*text*/) const override {}

  // For the test, which plays the network.
  bool blocked() const { return waiting_ && active(); }
  bool active() const { return moving_ && failure_.ok() && !transfers_.done(); }
  const client::RoundClient& client() const { return client_; }
  const std::shared_ptr<Wire>& wire() const { return wire_; }
  // Ends a Wait as a timeout or a signal does.
  void Interrupt() { failure_ = absl::CancelledError("interrupted"); }

  // Puts a chunk on the wire, and returns the wire if it is a new one.
  std::shared_ptr<Wire> SendChunk(absl::Time now) {
    const bool connects = !wire_;
    if (connects) wire_ = std::make_shared<Wire>();
    std::optional<v1::RunRequest> chunk = transfers_.NextChunk(now);
    if (chunk && !wire_->swallows) wire_->up.push_back(*std::move(chunk));
    return connects ? wire_ : nullptr;
  }

  void ReceiveChunk(absl::Time now) {
    if (!wire_) return;
    absl::Status status = wire_->swallows ? absl::OkStatus() : wire_->failure;
    if (!wire_->swallows && !wire_->down.empty()) {
      status = transfers_.OnChunk(std::move(wire_->down.front()), now);
      wire_->down.pop_front();
    } else if (status.ok()) {
      status = transfers_.CheckSilence(now);
    }
    DropUnlessOk(status);
  }

  bool awaits_slices() const { return sharded_.awaits_slices(); }
  void MoveSlices(SimulatedShards& shards, absl::Time now) {
    auto responses = shards.Use(sharded_.SliceRequests().value());
    transfers_.NoteSlices(1, now);
    if (!responses.ok()) return DropUnlessOk(responses.status());
    DropUnlessOk(sharded_.Complete(std::move(*responses), now));
  }

  void Drop(bool broken) {
    if (wire_) std::exchange(wire_, nullptr)->abandoned = true;
    transfers_.Disconnect(broken);
  }

 private:
  void DropUnlessOk(const absl::Status& status) {
    if (status.ok()) return;
    Drop(true);
    if (!absl::IsUnavailable(status)) failure_ = status;
  }

  client::RoundClient& client_;
  ShardedConversation sharded_;
  TransferClient transfers_;
  Fiber& fiber_;
  SimulatedTransport*& slot_;
  std::shared_ptr<Wire> wire_;
  absl::Status failure_;
  bool moving_ = false;
  bool waiting_ = false;
};

// Sends a piece of the first weights whenever the test says so.
class SimulatedSupplier : public client::Supplier {
 public:
  // `slot` points to the supplier from Begin on, for as long as it lives.
  SimulatedSupplier(const v1::Open& open, client::ReadPiece read, SimulatedSupplier*& slot)
      : read_(std::move(read)), slot_(slot) {
    request_.set_rank(open.rank());
    request_.set_incarnation(open.incarnation());
  }
  ~SimulatedSupplier() override {
    if (slot_ == this) slot_ = nullptr;
  }

  void Begin() override { slot_ = this; }
  bool done() const override { return done_; }
  absl::Status Run() override { return absl::UnimplementedError("no site here is sharded"); }

  void SendPiece(server::Coordinator& coordinator, absl::Time now) {
    const v1::SupplyResponse response = coordinator.Supply(request_, now).value();
    done_ = response.blocks() == 0;
    request_.mutable_piece()->set_first_block(response.first_block());
    request_.mutable_piece()->set_blocks(response.blocks());
    if (!done_) CHECK_OK(read_(*request_.mutable_piece()));
  }

 private:
  const client::ReadPiece read_;
  SimulatedSupplier*& slot_;
  v1::SupplyRequest request_;
  bool done_ = false;
};

}  // namespace gradwire::simulation
