#include "common/rpc/token_check.h"

#include <array>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/rpc/channel.h"
#include "grpc/grpc.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_interceptor.h"
#include "openssl/crypto.h"

namespace gradwire {
namespace {

namespace intercept = grpc::experimental;

using ReportRefusal = std::function<void(const absl::Status&)>;

class Guard : public intercept::Interceptor {
 public:
  Guard(const TokenCheck& token, const ReportRefusal& report, grpc::ServerContextBase& context)
      : token_(token), report_(report), context_(context) {}

  void Intercept(intercept::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(
            intercept::InterceptionHookPoints::POST_RECV_INITIAL_METADATA)) {
      if (const absl::Status status = token_.Check(context_); !status.ok()) {
        report_(status);
        grpc_call_cancel_with_status(context_.c_call(), GRPC_STATUS_UNAUTHENTICATED,
                                     std::string(status.message()).c_str(), nullptr);
      }
    }
    batch->Proceed();
  }

 private:
  const TokenCheck& token_;
  const ReportRefusal& report_;
  grpc::ServerContextBase& context_;
};

class GuardFactory : public intercept::ServerInterceptorFactoryInterface {
 public:
  GuardFactory(const TokenCheck& token, ReportRefusal report)
      : token_(token), report_(std::move(report)) {}

  intercept::Interceptor* CreateServerInterceptor(intercept::ServerRpcInfo* info) override {
    return new Guard(token_, report_, *info->server_context());
  }

 private:
  const TokenCheck& token_;
  ReportRefusal report_;
};

}  // namespace

TokenCheck::TokenCheck(std::string_view token) {
  if (!token.empty()) {
    expected_ = Sha256(std::array{kBearerPrefix, token});
  }
}

absl::Status TokenCheck::Check(const grpc::ServerContextBase& context) const {
  if (!expected_) return absl::OkStatus();
  const auto& metadata = context.client_metadata();
  const auto header = metadata.find({kAuthorizationKey.data(), kAuthorizationKey.size()});
  if (header == metadata.end()) {
    return absl::UnauthenticatedError("the server needs a token; set GRADWIRE_TOKEN");
  }
  const Sha256Digest given =
      Sha256(std::array{std::string_view(header->second.data(), header->second.size())});
  if (CRYPTO_memcmp(given.data(), expected_->data(), given.size()) != 0) {
    return absl::UnauthenticatedError("the token is not the server's");
  }
  return absl::OkStatus();
}

std::unique_ptr<intercept::ServerInterceptorFactoryInterface> TokenCheck::MakeGuard(
    ReportRefusal report) const {
  return std::make_unique<GuardFactory>(*this, std::move(report));
}

}  // namespace gradwire
