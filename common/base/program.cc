#include "common/base/program.h"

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

namespace gradwire {
namespace {

class OwnLines : public absl::LogSink {
  void Send(const absl::LogEntry& entry) override {
    const std::string_view file = entry.source_filename();
    if (absl::StrContains(file, "src/core/") || absl::StrContains(file, "src/cpp/")) return;
    std::cerr << absl::StrCat(
        absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ ", entry.timestamp(), absl::UTCTimeZone()),
        entry.text_message_with_newline());
  }
};

}  // namespace

void StartLogging() {
  // A closed pipe or an exceeded file size must give an error that can be reported, not a signal.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  if (std::getenv("GRPC_VERBOSITY") != nullptr) return;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  static OwnLines* const sink = new OwnLines;
  absl::AddLogSink(sink);
}

std::optional<int> ParseFlags(CLI::App& app, int argc, char** argv) {
  app.set_version_flag("--version", GRADWIRE_VERSION);
  app.set_config("--config", "", "A TOML file of flags");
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
