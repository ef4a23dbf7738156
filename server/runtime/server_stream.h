// The base of the server's streaming calls.
#pragma once

#include "common/rpc/stream_reactor.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

template <typename In, typename Out>
class ServerStream : public StreamReactor<In, Out> {
 public:
  explicit ServerStream(Runtime& runtime) : StreamReactor<In, Out>(runtime), runtime_(runtime) {}

 protected:
  Runtime& runtime() { return runtime_; }
  const Access& access() const { return static_cast<const Access&>(this->caller()); }

 private:
  Runtime& runtime_;
};

}  // namespace gradwire::server
