// What the streams of one gRPC server share.
#pragma once

#include <string_view>

#include "common/base/buffer_pool.h"
#include "common/rpc/open_streams.h"
#include "common/rpc/token_check.h"

namespace gradwire {

struct StreamHost {
  StreamHost(std::string_view token_in, size_t max_streams)
      : token(token_in), streams(max_streams) {}
  virtual ~StreamHost() = default;

  // Hears of each refusal or failure.
  virtual void Report(const absl::Status& /*status*/) {}

  const TokenCheck token;
  OpenStreams streams;
  BufferPool buffers;
};

}  // namespace gradwire
