#pragma once

#include "common/base/buffer_pool.h"
#include "common/base/float_mode.h"
#include "worker/client/session/meter.h"

namespace gradwire::client {

// Spans a user's call into gradwire: times it, lends it the group's spare buffers, and computes in
// the floating-point mode that every rank and the server share.
class CallScope {
 public:
  CallScope(Meter& meter, const BufferPool& buffers) : call_(meter), buffers_(buffers) {}

 private:
  Meter::Call call_;
  BufferPool::Scope buffers_;
  DefaultFloatMode float_mode_;
};

}  // namespace gradwire::client
