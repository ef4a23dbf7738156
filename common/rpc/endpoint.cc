#include "common/rpc/endpoint.h"

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "common/base/errors.h"
#include "common/rpc/channel.h"
#include "common/rpc/credentials.h"
#include "grpcpp/create_channel.h"

namespace gradwire {
namespace {

bool FromConnection(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status) || absl::IsUnknown(status);
}

}  // namespace

absl::StatusOr<Endpoint> Endpoint::Create(const std::string& address, const Security& security) {
  Endpoint endpoint;
  ABSL_ASSIGN_OR_RETURN(const Address parsed, InContext("server", ParseAddress(address)));
  endpoint.address_ = parsed.ToString();
  if (!security.token.empty()) {
    ABSL_ASSIGN_OR_RETURN(endpoint.token_, CleanToken(security.token));
  }
  if (security.tls_cert.empty() != security.tls_key.empty()) {
    return Invalid("tls_cert and tls_key go together");
  }
  grpc::SslCredentialsOptions tls;
  if (!security.tls_ca.empty()) {
    ABSL_ASSIGN_OR_RETURN(tls.pem_root_certs, ReadCertificates(security.tls_ca));
  }
  if (!security.tls_cert.empty()) {
    ABSL_ASSIGN_OR_RETURN(const KeyPair pair, ReadKeyPair(security.tls_cert, security.tls_key));
    tls.pem_cert_chain = pair.certificates;
    tls.pem_private_key = pair.key;
  }
  endpoint.encrypted_ = security.tls || !security.tls_ca.empty() || !security.tls_cert.empty();
  endpoint.credentials_ =
      endpoint.encrypted_ ? grpc::SslCredentials(tls) : grpc::InsecureChannelCredentials();
  return endpoint;
}

std::shared_ptr<grpc::Channel> Endpoint::NewChannel(absl::Duration keepalive) const {
  return grpc::CreateCustomChannel("dns:///" + address_, credentials_,
                                   ClientChannelArguments(keepalive));
}

void Endpoint::Authorize(grpc::ClientContext& context) const {
  if (token_.empty()) return;
  context.AddMetadata(std::string(kAuthorizationKey), absl::StrCat(kBearerPrefix, token_));
}

bool Endpoint::WorthRetrying(const absl::Status& status) {
  // gRPC gives a failed handshake the same code as a server that is down; only the text differs.
  for (std::string_view lasting : {"certificate verify failed", "hostname verification",
                                   "is not in peer certificate", "wrong version number"}) {
    if (absl::StrContainsIgnoreCase(status.message(), lasting)) return false;
  }
  return FromConnection(status);
}

absl::Status Endpoint::Explain(const absl::Status& status) const {
  if (!FromConnection(status)) return status;
  const bool hung_up = absl::StrContains(status.message(), "failed to connect") &&
                       !absl::StrContains(status.message(), "refused") && WorthRetrying(status);
  const char* hint = !hung_up     ? ""
                     : encrypted_ ? " (does it require a client certificate?)"
                                  : " (does it require TLS?)";
  return absl::UnavailableError(
      absl::StrCat("cannot use the server at ", address_, hint, ": ", status.message()));
}

}  // namespace gradwire
