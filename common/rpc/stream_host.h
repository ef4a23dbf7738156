// What the streams of one gRPC server share.
#pragma once

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/base/buffer_pool.h"
#include "common/rpc/open_streams.h"

namespace google::protobuf {
class Message;
}
namespace grpc {
class ServerContextBase;
}

namespace gradwire {

// Who makes one call.
class Caller {
 public:
  virtual ~Caller() = default;
  // An error once its identity has been revoked. Thread-safe.
  virtual absl::Status CheckNotRevoked() const = 0;
  // Sees each request of the call, in turn, before anything acts on it.
  virtual absl::Status Authorize(const google::protobuf::Message& request) = 0;
};

struct StreamHost {
  explicit StreamHost(size_t max_streams) : streams(max_streams) {}
  virtual ~StreamHost() = default;

  // Has no side effects, as it runs more than once for a call.
  virtual absl::StatusOr<std::shared_ptr<Caller>> Authenticate(
      const grpc::ServerContextBase& context) = 0;
  // Hears once of each call that has failed that.
  virtual void ReportStranger(const grpc::ServerContextBase& /*context*/,
                              std::string_view /*method*/, const absl::Status& /*status*/) {}
  // Hears of each other refusal or failure.
  virtual void Report(const absl::Status& /*status*/) {}

  OpenStreams streams;
  BufferPool buffers;
};

}  // namespace gradwire
