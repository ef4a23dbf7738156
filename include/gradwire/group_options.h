// How a worker reaches the server and joins a job. A setting that is left empty is taken from the
// environment variable named beside it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradwire {

struct Security {
  std::string token = "";  // GRADWIRE_TOKEN
  // TLS with the system's authorities (GRADWIRE_TLS=1). Any of the files below implies TLS.
  bool tls = false;
  std::string tls_ca = "";  // GRADWIRE_TLS_CA: the authority that signed the server's certificate.
  std::string tls_cert = "";  // GRADWIRE_TLS_CERT: this worker's own certificate, if one is needed.
  std::string tls_key = "";   // GRADWIRE_TLS_KEY
};

struct GroupOptions {
  std::string server = "";  // HOST:PORT. GRADWIRE_SERVER, else 127.0.0.1:7070.
  std::string job = "";
  // GRADWIRE_RANK, RANK, srun's SLURM_PROCID or JOB_COMPLETION_INDEX. Without any, the server gives
  // a free rank.
  std::optional<int> rank = std::nullopt;
  // GRADWIRE_WORLD_SIZE, WORLD_SIZE or SLURM_NTASKS.
  std::optional<int> world_size = std::nullopt;

  // All workers of a job must agree on these three.
  int min_workers = 0;  // The pushes that a round needs; 0 for all the workers that it samples.
  double straggler_seconds = 5;  // How long a round that has them waits for other live workers.
  double participation = 1;      // The share of the ranks that each round samples.

  // The longest that any call waits without progress, reconnecting as needed. Bytes that move to or
  // from this worker, or a rank that it waits for, are progress.
  double timeout_seconds = 60;
  Security security = {};
  // Asked about ten times a second during a wait, on the waiting thread. True ends the wait with
  // kCancelled.
  std::function<bool()> interrupted = nullptr;

  // GRADWIRE_PEER_ADDRESS: the HOST:PORT at which neighbours reach this worker, where port 0 picks
  // one; or "relay" to receive through the server. By default it is the address from which the
  // worker reaches the server, and under TLS "relay".
  std::string peer_address = "";
  std::string peer_listen = "";  // GRADWIRE_PEER_LISTEN: where to listen, if not at peer_address.

  // Gets a line for people every few seconds during a long wait, on the waiting thread: what is
  // being transferred and how far it is, or who holds things up. It also hears of pushes that keep
  // coming too late.
  std::function<void(std::string_view)> on_wait = nullptr;
  // Gets a line for people whenever Auto has made a markedly new choice, on the stepping thread.
  std::function<void(std::string_view)> on_choice = nullptr;
  // GRADWIRE_SITE_NAME: what the status page calls this worker, unless it has a token of its own.
  std::string site_name = "";
};

// Fills empty settings from the environment.
absl::StatusOr<GroupOptions> WithEnvironment(GroupOptions options);
Security WithEnvironment(Security security);
std::string ServerOrDefault(const std::string& server);

}  // namespace gradwire
