// gradwire-server: flags and signals.
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "CLI/CLI.hpp"
#include "absl/strings/str_join.h"
#include "common/base/program.h"
#include "server/runtime/process_memory.h"
#include "server/server.h"

namespace gradwire::server {
namespace {

// Each worker keeps two or more connections, and the usual soft limit is 1,024 files.
void RaiseFileLimit() {
  rlimit files = {};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

void AddFlags(CLI::App& app, ServerOptions& options) {
  // An unset variable in a script must not pass for a flag that was left out.
  const CLI::Validator named(
      [](const std::string& path) { return path.empty() ? "the path is empty" : ""; }, "");
  app.option_defaults()->always_capture_default();
  app.add_option("--listen", options.listen, "The gRPC address; port 0 picks a free one");
  app.add_option("--http", options.http, "The address of /metrics, /healthz and the status page");
  app.add_option("--state-dir", options.state_dir,
                 "Where jobs are kept; else the port's folder in $XDG_STATE_HOME/gradwire")
      ->check(named);
  app.add_flag("--no-state", options.no_state, "Keep nothing: every job ends with the process");
  app.add_option("--durability", options.durability,
                 "What a finished round survives: a loss of power, or only the end of the process")
      ->check(CLI::IsMember({"power", "process"}));
  app.add_option("--lease-seconds", options.lease_seconds,
                 "How long a worker counts as live after its last heartbeat");
  app.add_option("--idle-seconds", options.idle_seconds,
                 "How long a job without workers stays in memory");
  app.add_option("--threads", options.threads, "Threads that decode, aggregate and store")
      ->check(CLI::Range(1, 1024));

  app.option_defaults()->group("Security");
  app.add_option("--tls-cert", options.tls_cert, "The server's certificate chain (PEM)");
  app.add_option("--tls-key", options.tls_key, "Its private key (PEM)");
  app.add_option("--tls-client-ca", options.tls_client_ca,
                 "Require client certificates signed by this authority (PEM)")
      ->check(named);
  app.add_option("--tls-ca", options.tls_ca,
                 "The authority of the other shards' certificates (PEM); else the system's");
  app.add_option(
         "--token-file", options.token_file,
         "Require tokens; this file has the operator's, which has every right; else GRADWIRE_TOKEN")
      ->check(named);
  app.add_option("--worker-token-file", options.worker_token_file,
                 "A token that workers share, with which they can train in any job")
      ->check(named);
  app.add_option("--worker-shards", options.worker_shards,
                 "The shards on which that token starts jobs, as the workers list them");
  app.add_option(
      "--audit-log", options.audit_log,
      "Who joined, exported, changed or was refused; else audit.log in the state folder");
  app.add_flag("--http-tls", options.http_tls, "Serve the HTTP port with --tls-cert too");
  app.add_option("--http-token-file", options.http_token_file,
                 "The read-only token of the status page and the metrics; else a server with "
                 "tokens or client certificates makes one")
      ->check(named);
  app.add_flag("--insecure", options.insecure,
               "Listen beyond loopback without TLS and authentication");

  app.option_defaults()->group("Limits");
  Limits& limits = options.limits;
  const CLI::Range count(int64_t{1}, int64_t{1} << 48, "POSITIVE");
  app.add_option("--max-jobs", limits.max_jobs, "Jobs that have not finished")->check(count);
  app.add_option("--max-workers", limits.max_workers, "Ranks in a job")->check(count);
  app.add_option("--max-exchanges", limits.max_exchanges, "Exchanges in a job")->check(count);
  app.add_option("--max-tensors", limits.max_tensors, "Tensors in an exchange")->check(count);
  app.add_option("--max-elements", limits.max_elements, "Elements in an exchange")->check(count);
  app.add_option("--max-streams", limits.max_streams, "Open streams")->check(count);
  const auto add_memory = [&](const char* name, uint64_t& bytes, const char* help,
                              const char* usual) {
    app.add_option(name, bytes, help)
        ->transform(CLI::AsSizeValue(true).description("SIZE"))
        ->default_str(usual);
  };
  add_memory("--max-memory-bytes", limits.max_memory_bytes,
             "Memory for all that clients make the server hold", "3/4 of what it may use");
  add_memory("--max-buffered-bytes", limits.max_buffered_bytes,
             "Of that, for exchanges and the pushes in hand", "all");
  add_memory("--max-replay-bytes", limits.max_replay_bytes, "Of that, for replay tables",
             "1/2 of what it may use");
  app.add_option("--max-tables", limits.max_tables, "Replay tables in a job")->check(count);
  app.add_option("--max-item-bytes", limits.max_item_bytes, "One item of a replay table")
      ->transform(CLI::AsSizeValue(true).description("SIZE"));
  app.add_option("--max-batch-bytes", limits.max_batch_bytes, "The items of one append or sample")
      ->transform(CLI::AsSizeValue(true).description("SIZE"));
  app.add_option("--max-logits", limits.max_logits, "Logits in a matrix that the server balances")
      ->check(count);
  app.add_option("--max-ring-bytes", limits.max_ring_bytes,
                 "Recent results that an exchange keeps for catching up")
      ->transform(CLI::AsSizeValue(true).description("SIZE"));
  app.add_option("--history-rounds", limits.history_rounds,
                 "Rounds between the checkpoints that are kept for a rollback")
      ->check(count);
  app.add_option("--max-history-bytes", limits.max_history_bytes, "Disk for those of one model")
      ->transform(CLI::AsSizeValue(true).description("SIZE"))
      ->default_str("8 times its weights, or 64 MiB");
}

// A limit that was given for a part raises the whole's default, up to what the process may use.
absl::Status FillMemoryLimits(const CLI::App& app, ServerOptions& options) {
  const uint64_t usable = UsableMemoryBytes(options.threads);
  Limits& limits = options.limits;
  const bool buffered_given = app.count("--max-buffered-bytes") > 0;
  if (app.count("--max-replay-bytes") == 0) limits.max_replay_bytes = usable / 2;
  if (app.count("--max-memory-bytes") == 0) {
    const uint64_t largest_part =
        std::max(buffered_given ? limits.max_buffered_bytes : 0, limits.max_replay_bytes);
    limits.max_memory_bytes = std::clamp(largest_part, usable / 4 * 3, usable);
  } else if (limits.max_memory_bytes > usable) {
    return Invalid("--max-memory-bytes is ", limits.max_memory_bytes,
                   ", but this process may use only ", usable);
  }
  if (!buffered_given) limits.max_buffered_bytes = UINT64_MAX;
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  // Blocked before any thread starts, so that only sigtimedwait receives them.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  ServerOptions options;
  options.threads = std::clamp(std::thread::hardware_concurrency(), 2U, 16U);
  if (const char* token = std::getenv("GRADWIRE_TOKEN")) options.token = token;
  CLI::App app("The gradwire parameter server", "gradwire-server");
  AddFlags(app, options);
  if (const std::optional<int> code = ParseFlags(app, argc, argv)) return *code;
  SetUpProcess(FailedHandshakes::kLog);
  RaiseFileLimit();
  if (const int code = ExitStatus(app.get_name(), FillMemoryLimits(app, options))) return code;

  const auto server = Server::Start(options);
  if (!server.ok()) return ExitStatus(app.get_name(), server.status());
  // Programs parse the first line, and find the others there with it.
  std::cout << absl::StrCat("listening on ", (*server)->grpc_address(), ", status at ",
                            options.http_tls ? "https://" : "http://", (*server)->http_address(),
                            "/\n", absl::StrJoin((*server)->notes(), "\n"), "\n")
            << std::flush;
  // Files that Kubernetes renews come with no signal.
  constexpr timespec kReloadInterval = {.tv_sec = 2};
  while (true) {
    const int signal = sigtimedwait(&signals, nullptr, &kReloadInterval);
    if (signal == SIGINT || signal == SIGTERM) return 0;
    (*server)->ReloadSecrets();
  }
}

}  // namespace
}  // namespace gradwire::server

int main(int argc, char** argv) { return gradwire::server::Main(argc, argv); }
