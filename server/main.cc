// gradwire-server: flags and signals.
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/base/file.h"
#include "common/base/program.h"
#include "server/server.h"

namespace gradwire::server {
namespace {

// The machine's memory, or the container's share of it.
uint64_t UsableMemoryBytes() {
  const auto physical = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  const absl::StatusOr<std::string> text = ReadFile("/sys/fs/cgroup/memory.max", 64);
  uint64_t share = 0;
  return text.ok() && absl::SimpleAtoi(*text, &share) ? std::min(physical, share) : physical;
}

// Each worker keeps two or more connections, and the usual soft limit is 1,024 files.
void RaiseFileLimit() {
  rlimit files = {};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

void AddFlags(CLI::App& app, ServerOptions& options) {
  app.option_defaults()->always_capture_default();
  app.add_option("--listen", options.listen, "The gRPC address; port 0 picks a free one");
  app.add_option("--http", options.http, "The address of /metrics, /healthz and the status page");
  app.add_option("--state-dir", options.state_dir, "Keep jobs here, and recover them at the start");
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
                 "Require client certificates signed by this authority (PEM)");
  app.add_option("--token-file", options.token_file,
                 "Require the bearer token in this file; GRADWIRE_TOKEN stands in for it");
  app.add_flag("--insecure", options.insecure,
               "Listen beyond loopback without TLS and authentication");

  app.option_defaults()->group("Limits");
  Limits& limits = options.limits;
  const CLI::Range count(int64_t{1}, int64_t{1} << 48, "POSITIVE");
  app.add_option("--max-jobs", limits.max_jobs, "Jobs")->check(count);
  app.add_option("--max-workers", limits.max_workers, "Ranks in a job")->check(count);
  app.add_option("--max-exchanges", limits.max_exchanges, "Exchanges in a job")->check(count);
  app.add_option("--max-tensors", limits.max_tensors, "Tensors in an exchange")->check(count);
  app.add_option("--max-elements", limits.max_elements, "Elements in an exchange")->check(count);
  app.add_option("--max-streams", limits.max_streams, "Open streams")->check(count);
  app.add_option("--max-buffered-bytes", limits.max_buffered_bytes,
                 "Memory for all exchanges and the pushes in hand")
      ->transform(CLI::AsSizeValue(true).description("SIZE"));
  app.add_option("--max-tables", limits.max_tables, "Replay tables in a job")->check(count);
  app.add_option("--max-replay-bytes", limits.max_replay_bytes, "Memory for all replay tables")
      ->transform(CLI::AsSizeValue(true).description("SIZE"));
  app.add_option("--max-item-bytes", limits.max_item_bytes, "One item of a replay table")
      ->transform(CLI::AsSizeValue(true).description("SIZE"));
  app.add_option("--max-batch-bytes", limits.max_batch_bytes, "The items of one append or sample")
      ->transform(CLI::AsSizeValue(true).description("SIZE"));
  app.add_option("--max-logits", limits.max_logits, "Logits in a matrix that the server balances")
      ->check(count);
  app.add_option("--max-ring-bytes", limits.max_ring_bytes,
                 "Recent results that an exchange keeps for catching up")
      ->transform(CLI::AsSizeValue(true).description("SIZE"));
}

int Main(int argc, char** argv) {
  // Blocked before any thread starts, so that only sigwait receives them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);

  ServerOptions options;
  options.threads = std::clamp(std::thread::hardware_concurrency(), 2U, 16U);
  options.limits.max_buffered_bytes = UsableMemoryBytes() / 4 * 3;
  options.limits.max_replay_bytes = UsableMemoryBytes() / 2;
  if (const char* token = std::getenv("GRADWIRE_TOKEN")) options.token = token;
  CLI::App app("The gradwire parameter server", "gradwire-server");
  AddFlags(app, options);
  if (const std::optional<int> code = ParseFlags(app, argc, argv)) return *code;
  StartLogging();
  RaiseFileLimit();

  const auto server = Server::Start(options);
  if (!server.ok()) return ExitStatus(app.get_name(), server.status());
  std::cout << "listening on " << (*server)->grpc_address() << ", status at http://"
            << (*server)->http_address() << "/\n"
            << std::flush;
  int signal = 0;
  sigwait(&stop_signals, &signal);
  return 0;
}

}  // namespace
}  // namespace gradwire::server

int main(int argc, char** argv) { return gradwire::server::Main(argc, argv); }
