#include "common/base/program.h"

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "CLI/CLI.hpp"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "common/base/config_file.h"

namespace gradwire {
namespace {

// gRPC allocates a buffer for every 64 kB that it reads, and glibc would give those back to the
// system after each message. It learns to keep twice the size of the largest block ever freed.
void KeepReadBuffersMapped() {
  void* volatile block = std::malloc(size_t{16} << 20);
  std::free(block);
}

class OwnLines : public absl::LogSink {
 public:
  explicit OwnLines(FailedHandshakes handshakes) : handshakes_(handshakes) {}

 private:
  void Send(const absl::LogEntry& entry) override {
    const std::string_view file = entry.source_filename();
    std::string_view lead;
    if (absl::StrContains(file, "src/core/") || absl::StrContains(file, "src/cpp/")) {
      // Only gRPC's log says why it has refused a client's handshake.
      if (handshakes_ == FailedHandshakes::kDrop || !file.ends_with("/ssl_transport_security.cc"))
        return;
      const int64_t second = absl::ToUnixSeconds(entry.timestamp());
      const size_t hash = std::hash<std::string_view>()(entry.text_message());
      if (last_handshake_.exchange(hash + second / 10) == hash + second / 10) return;
      lead = "error: a client's TLS handshake failed: ";
    }
    std::cerr << absl::StrCat(
        absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ ", entry.timestamp(), absl::UTCTimeZone()), lead,
        entry.text_message_with_newline());
  }

  const FailedHandshakes handshakes_;
  // So that a client that retries costs a line in ten seconds.
  std::atomic<size_t> last_handshake_ = 0;
};

}  // namespace

void SetUpProcess(FailedHandshakes handshakes) {
  KeepReadBuffersMapped();
  // A closed pipe or an exceeded file size must give an error that can be reported, not a signal.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  if (std::getenv("GRPC_VERBOSITY") != nullptr) return;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  static OwnLines* const sink = new OwnLines(handshakes);
  absl::AddLogSink(sink);
}

std::optional<int> ParseFlags(CLI::App& app, int argc, char** argv) {
  app.set_version_flag("--version", GRADWIRE_VERSION);
  app.set_config("--config", "", "A TOML file of flags");
  app.config_formatter(std::make_shared<TomlConfig>());
  app.allow_config_extras(CLI::config_extras_mode::error);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    return ExitStatus(app.get_name(), absl::InvalidArgumentError(error.what()));
  }
  return std::nullopt;
}

int ExitStatus(std::string_view program, const absl::Status& status) {
  if (status.ok()) return 0;
  const std::string line =
      absl::StrReplaceAll(status.message(), {{"\n", " "}, {"\r", " "}, {"\x1b", " "}});
  std::cerr << absl::StrCat(program, ": ", line, "\n");
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

}  // namespace gradwire
