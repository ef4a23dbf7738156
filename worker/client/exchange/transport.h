// What carries out a RoundClient's tasks: an I/O thread over gRPC, or the tests' simulated network.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "worker/client/exchange/round_client.h"

namespace gradwire::client {

// Between Begin and the next Wait, Pause or Disconnect, the client is the transport's and no one
// else may use it. Not thread-safe.
class Transport {
 public:
  virtual ~Transport() = default;

  // Starts moving bytes, and returns at once. That goes on, through any number of cuts and without
  // a timeout, until the client is done.
  virtual void Begin() = 0;
  // The error with which that has ended, if it has. Does not block.
  virtual absl::Status Poll() = 0;
  // Whether it has ended, one way or the other. Does not block.
  virtual bool done() = 0;
  // Blocks until the client is done, with or without a Begin. An error disconnects; the tasks
  // remain, and a later Wait goes on with them.
  virtual absl::Status Wait() = 0;
  // The same after a Begin, except that it returns at a stalemate (see Waiting), and moves bytes
  // on.
  virtual absl::Status WaitOrYield() { return Wait(); }
  // Blocks until done(), for no longer than that. Only an interruption is an error.
  virtual absl::Status Linger(absl::Duration /*longest*/) { return absl::OkStatus(); }
  // Takes the client back, and leaves the stream open.
  virtual void Pause() = 0;
  // Closes the stream too, which withdraws a push from its round.
  virtual void Disconnect() = 0;

  // An error if the group can no longer be used.
  virtual absl::Status Check() const = 0;
  // Shows a line to the user.
  virtual void Tell(std::string_view text) const = 0;
};

using MakeTransport = std::function<std::unique_ptr<Transport>(RoundClient&)>;

}  // namespace gradwire::client
