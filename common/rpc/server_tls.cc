#include "common/rpc/server_tls.h"

#include <grpcpp/security/server_credentials.h>

#include <utility>
#include <vector>

#include "absl/status/status_macros.h"

namespace gradwire {

absl::StatusOr<ServerTls> ServerTls::Read(Paths paths) {
  ServerTls tls;
  tls.paths_ = std::move(paths);
  tls.credentials_ = grpc::InsecureServerCredentials();
  if (tls.paths_.certificate.empty()) return tls;
  tls.provider_ = std::make_shared<grpc::experimental::InMemoryCertificateProvider>();
  ABSL_RETURN_IF_ERROR(tls.Reload().status());
  ABSL_ASSIGN_OR_RETURN(auto options,
                        grpc::experimental::TlsServerCredentialsOptions::Create(tls.provider_));
  if (!tls.paths_.client_ca.empty()) {
    options.set_root_certificate_provider(tls.provider_);
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  tls.credentials_ = grpc::experimental::TlsServerCredentials(options);
  return tls;
}

absl::StatusOr<bool> ServerTls::Reload() {
  if (!provider_) return false;
  ABSL_ASSIGN_OR_RETURN(KeyPair pair, ReadKeyPair(paths_.certificate, paths_.key));
  std::string authorities;
  if (!paths_.client_ca.empty()) {
    ABSL_ASSIGN_OR_RETURN(authorities, ReadCertificates(paths_.client_ca));
  }
  if (pair.certificates == key_pair_.certificates && authorities == authorities_) return false;
  if (!authorities.empty()) ABSL_RETURN_IF_ERROR(provider_->UpdateRoot(authorities));
  ABSL_RETURN_IF_ERROR(provider_->UpdateIdentityKeyCertPair(
      std::vector<grpc::experimental::IdentityKeyOrSignerCertPair>{{pair.key, pair.certificates}}));
  key_pair_ = std::move(pair);
  authorities_ = std::move(authorities);
  return true;
}

}  // namespace gradwire
