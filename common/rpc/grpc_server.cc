#include "common/rpc/grpc_server.h"

#include <grpcpp/support/server_interceptor.h>

#include <vector>

#include "common/rpc/channel.h"
#include "common/rpc/listen.h"
#include "grpcpp/server_builder.h"

namespace gradwire {

namespace {

namespace intercept = grpc::experimental;

// Ends every call of a stranger, to gRPC's own services too. A handler may still run after that, so
// each of ours authenticates again before it acts. Probes have no token, and may ask for health.
class Authenticator : public intercept::Interceptor {
 public:
  Authenticator(StreamHost& host, intercept::ServerRpcInfo& call) : host_(host), call_(call) {}

  void Intercept(intercept::InterceptorBatchMethods* batch) override {
    const std::string_view method = absl::NullSafeStringView(call_.method());
    if (batch->QueryInterceptionHookPoint(
            intercept::InterceptionHookPoints::POST_RECV_INITIAL_METADATA) &&
        method != "/grpc.health.v1.Health/Check") {
      grpc::ServerContextBase& context = *call_.server_context();
      if (const absl::Status status = host_.Authenticate(context).status(); !status.ok()) {
        host_.ReportStranger(context, method, status);
        grpc_call_cancel_with_status(context.c_call(), GRPC_STATUS_UNAUTHENTICATED,
                                     std::string(status.message()).c_str(), nullptr);
      }
    }
    batch->Proceed();
  }

 private:
  StreamHost& host_;
  intercept::ServerRpcInfo& call_;
};

class AuthenticatorFactory : public intercept::ServerInterceptorFactoryInterface {
 public:
  explicit AuthenticatorFactory(StreamHost& host) : host_(host) {}

  intercept::Interceptor* CreateServerInterceptor(intercept::ServerRpcInfo* call) override {
    return new Authenticator(host_, *call);
  }

 private:
  StreamHost& host_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<grpc::Server>> StartGrpcServer(
    Address& address, const std::shared_ptr<grpc::ServerCredentials>& credentials, StreamHost& host,
    absl::Duration keepalive, std::span<grpc::Service* const> services) {
  ABSL_RETURN_IF_ERROR(CheckCanListen(address));
  grpc::ServerBuilder builder;
  ConfigureServerChannels(keepalive, builder);
  const std::string asked = address.ToString();
  builder.AddListeningPort(asked, credentials, &address.port);
  for (grpc::Service* service : services) builder.RegisterService(service);
  std::vector<std::unique_ptr<intercept::ServerInterceptorFactoryInterface>> interceptors;
  interceptors.push_back(std::make_unique<AuthenticatorFactory>(host));
  builder.experimental().SetInterceptorCreators(std::move(interceptors));
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) return Refused("cannot listen on ", asked, "; GRPC_VERBOSITY=error shows why");
  return server;
}

}  // namespace gradwire
