#include "common/rpc/grpc_server.h"

#include <vector>

#include "common/rpc/channel.h"
#include "common/rpc/listen.h"
#include "grpcpp/server_builder.h"

namespace gradwire {

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ReadServerCredentials(
    const std::string& tls_cert, const std::string& tls_key, const std::string& client_ca) {
  if (tls_cert.empty()) return grpc::InsecureServerCredentials();
  ABSL_ASSIGN_OR_RETURN(const KeyPair pair, ReadKeyPair(tls_cert, tls_key));
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back({pair.key, pair.certificates});
  if (!client_ca.empty()) {
    ABSL_ASSIGN_OR_RETURN(tls.pem_root_certs, ReadCertificates(client_ca));
    tls.client_certificate_request = GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
  }
  return grpc::SslServerCredentials(tls);
}

absl::StatusOr<std::unique_ptr<grpc::Server>> StartGrpcServer(
    Address& address, const std::shared_ptr<grpc::ServerCredentials>& credentials, StreamHost& host,
    absl::Duration keepalive, std::span<grpc::Service* const> services) {
  ABSL_RETURN_IF_ERROR(CheckCanListen(address));
  grpc::ServerBuilder builder;
  ConfigureServerChannels(keepalive, builder);
  const std::string asked = address.ToString();
  builder.AddListeningPort(asked, credentials, &address.port);
  for (grpc::Service* service : services) builder.RegisterService(service);
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> guards;
  guards.push_back(host.token.MakeGuard([&host](const absl::Status& why) { host.Report(why); }));
  builder.experimental().SetInterceptorCreators(std::move(guards));
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) return Refused("cannot listen on ", asked, "; GRPC_VERBOSITY=error shows why");
  return server;
}

}  // namespace gradwire
