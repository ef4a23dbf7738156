#include "worker/client/neighbors/peer_port.h"

#include <array>
#include <chrono>

#include "common/rpc/address.h"
#include "common/rpc/delivery.h"
#include "common/rpc/grpc_server.h"
#include "common/rpc/listen.h"
#include "common/rpc/server_tls.h"
#include "common/rpc/token.h"
#include "gradwire/v1/neighbors.grpc.pb.h"

namespace gradwire::client {
namespace {

class OwnLetters : public Recipient {
 public:
  OwnLetters(Meter& meter, Mailbox& mailbox) : meter_(meter), mailbox_(mailbox) {}

  Mailbox& mailbox() override { return mailbox_; }
  void CountDelivered(size_t bytes) override {
    meter_.CountMessage(Direction::kDown, TrafficKind::kNeighbor, bytes);
  }
  absl::StatusOr<std::shared_ptr<void>> Reserve(uint64_t /*bytes*/) override {
    return std::shared_ptr<void>();
  }

 private:
  Meter& meter_;
  Mailbox& mailbox_;
};

// Neighbours show the token that this worker shows the server.
class PeerHost : public StreamHost {
 public:
  PeerHost(std::string_view token, size_t max_streams)
      : StreamHost(max_streams),
        token_(token.empty() ? std::nullopt : std::optional(HashToken(token))) {}

  absl::StatusOr<std::shared_ptr<Caller>> Authenticate(
      const grpc::ServerContextBase& context) override {
    const std::optional<std::string_view> given = BearerToken(context);
    if (token_ && !(given && SameDigest(HashToken(*given), *token_)))
      return TokenRefused(given.has_value());
    return std::make_shared<Neighbor>();
  }

 private:
  struct Neighbor : Caller {
    absl::Status CheckNotRevoked() const override { return absl::OkStatus(); }
    absl::Status Authorize(const google::protobuf::Message& /*request*/) override {
      return absl::OkStatus();
    }
  };

  const std::optional<Sha256Digest> token_;
};

class ServingPort : public PeerPort, public v1::NeighborService::CallbackService {
 public:
  ServingPort(Session& session, Mailbox& mailbox)
      : session_(session),
        host_(session.welcome().needs_token() ? session.endpoint().token() : "",
              4 * session.join().policy().world_size() + 16),
        letters_(std::make_shared<OwnLetters>(session.meter(), mailbox)) {}

  ~ServingPort() override {
    host_.streams.EndAll(absl::UnavailableError("the worker has left"));
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(1));
  }

  // A port of 0 in `advertised` becomes the one that it listens on.
  absl::Status Start(Address listen, Address advertised) {
    const Security& security = session_.options().security;
    ABSL_ASSIGN_OR_RETURN(
        const ServerTls tls,
        ServerTls::Read({security.tls_cert, security.tls_key,
                         session_.welcome().needs_client_certificate() ? security.tls_ca : ""}));
    ABSL_ASSIGN_OR_RETURN(server_,
                          StartGrpcServer(listen, tls.credentials(), host_, session_.lease(),
                                          std::array<grpc::Service*, 1>{this}));
    if (advertised.port == 0) advertised.port = listen.port;
    address_ = advertised.ToString();
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  grpc::ServerBidiReactor<v1::DeliverRequest, v1::DeliverResponse>* Deliver(
      grpc::CallbackServerContext* context) override {
    const auto find = [this](const v1::Link& link) -> absl::StatusOr<std::shared_ptr<Recipient>> {
      const v1::Join& join = session_.join();
      if (link.generation() == join.generation() && link.receiver() == join.rank() &&
          link.sender() < join.policy().world_size()) {
        return letters_;
      }
      return absl::NotFoundError("a worker of another job or rank has that address");
    };
    return AcceptDelivery(host_, find, *context);
  }

 private:
  Session& session_;
  PeerHost host_;
  std::shared_ptr<OwnLetters> letters_;
  std::string address_;
  std::unique_ptr<grpc::Server> server_;
};

absl::Status CheckMayListen(const Session& session, const Address& listen) {
  const Security& security = session.options().security;
  const v1::Welcome& rules = session.welcome();
  const bool encrypted = session.endpoint().encrypted();
  if (encrypted && security.tls_cert.empty()) {
    return Invalid("under TLS, a peer_address needs tls_cert and tls_key");
  }
  if (rules.needs_client_certificate() && security.tls_ca.empty()) {
    return Invalid("a peer_address needs tls_ca, to check the neighbours' certificates");
  }
  ABSL_ASSIGN_OR_RETURN(const bool loopback, IsLoopback(listen));
  if (loopback || rules.insecure() ||
      (encrypted && (rules.needs_token() || rules.needs_client_certificate()))) {
    return absl::OkStatus();
  }
  return Invalid(listen.ToString(), " is reachable from other machines, which needs a server with ",
                 "TLS and a token or client certificates, or one started with --insecure");
}

}  // namespace

absl::StatusOr<std::unique_ptr<PeerPort>> PeerPort::Open(Session& session, Mailbox& mailbox) {
  const GroupOptions& options = session.options();
  const bool chosen = !options.peer_address.empty();
  if (!chosen && !options.peer_listen.empty()) return Invalid("peer_listen needs a peer_address");
  // Only the user knows whether this worker's certificate names it as its neighbours would.
  if (options.peer_address == "relay" || (!chosen && session.endpoint().encrypted()))
    return nullptr;
  if (session.welcome().own_identity()) {
    if (chosen)
      return Invalid("a site with a token of its own takes no peer_address but \"relay\"");
    return nullptr;
  }
  Address advertised;
  if (chosen) {
    ABSL_ASSIGN_OR_RETURN(advertised,
                          InContext("peer_address", ParseAddress(options.peer_address)));
  } else {
    ABSL_ASSIGN_OR_RETURN(advertised.host,
                          OwnHostTowards(ParseAddress(session.endpoint().address()).value()));
  }
  Address listen = advertised;
  if (!options.peer_listen.empty()) {
    ABSL_ASSIGN_OR_RETURN(listen, InContext("peer_listen", ParseAddress(options.peer_listen)));
  }
  if (absl::Status allowed = CheckMayListen(session, listen); !allowed.ok()) {
    if (chosen) return allowed;
    return nullptr;
  }
  auto port = std::make_unique<ServingPort>(session, mailbox);
  ABSL_RETURN_IF_ERROR(port->Start(listen, advertised));
  return port;
}

}  // namespace gradwire::client
