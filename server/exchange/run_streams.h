// ExchangeService's calls about runs: entering one, and its extras.
#pragma once

#include "gradwire/v1/exchange.grpc.pb.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

grpc::ServerBidiReactor<v1::EnterRequest, v1::EnterResponse>* AcceptEntry(
    Runtime& runtime, grpc::CallbackServerContext& context);
grpc::ServerBidiReactor<v1::TransferExtrasRequest, v1::TransferExtrasResponse>* AcceptExtras(
    Runtime& runtime, grpc::CallbackServerContext& context);

}  // namespace gradwire::server
