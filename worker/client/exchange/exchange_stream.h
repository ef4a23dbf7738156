// One connection's stream to an exchange.
#pragma once

#include "gradwire/v1/exchange.pb.h"
#include "worker/client/session/counted_stream.h"

namespace gradwire::client {

class ExchangeStream : public CountedStream<v1::RunRequest, v1::RunResponse> {
 public:
  ExchangeStream(const Endpoint& endpoint, absl::Duration keepalive, Meter& meter)
      : CountedStream(endpoint, keepalive, "/gradwire.v1.ExchangeService/Run", meter,
                      TrafficKind::kControl) {}
};

}  // namespace gradwire::client
