// A group's lossless all-reduce: one exchange without a layout, whose pushes each bring their own.
#pragma once

#include <memory>

#include "worker/client/exchange/io_thread.h"

namespace gradwire::client {

// Not thread-safe.
class AllReducer {
 public:
  explicit AllReducer(const std::shared_ptr<Session>& session);

  // See Group::AllReduce. After a timeout, a call with the same values is taken for the same call,
  // and gets the mean that the other ranks may have got already.
  absl::Status Reduce(MutableTensorView values, const Layout& layout);

 private:
  absl::Status Submit(OutgoingPush push, const Layout& layout);

  Session& session_;
  RoundClient client_;
  IoThread io_;
  bool in_step_ = false;
  uint64_t sequence_ = 0;
};

}  // namespace gradwire::client
