// What our programs have in common: flags, logging and exit statuses.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/status.h"

namespace CLI {  // NOLINT(readability-identifier-naming): CLI11's name.
class App;
}

namespace gradwire {

enum class FailedHandshakes : uint8_t { kDrop, kLog };

// Sets signals and malloc as suits our programs, which a library may not, and sends our log lines
// to stderr. gRPC's own are dropped unless GRPC_VERBOSITY is set: they repeat errors that we report
// anyway, and a failure is to take one line.
void SetUpProcess(FailedHandshakes handshakes = FailedHandshakes::kDrop);

// Adds --version and --config, and parses. Returns an exit status if the program is to end.
std::optional<int> ParseFlags(CLI::App& app, int argc, char** argv);

// 0 for success, 2 for bad usage (kInvalidArgument) and 1 for any other error, which it prints on
// one line.
int ExitStatus(std::string_view program, const absl::Status& status);

}  // namespace gradwire
