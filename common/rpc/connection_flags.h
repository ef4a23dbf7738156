// The flags with which any of our programs reaches a server and joins a job.
#pragma once

#include <string>

#include "CLI/CLI.hpp"
#include "absl/status/status_macros.h"
#include "common/rpc/credentials.h"
#include "gradwire/group_options.h"

namespace gradwire {

inline void AddPlaceFlags(CLI::App& app, GroupOptions& options) {
  app.add_option("--job", options.job, "The job's name")->required();
  app.add_option(
      "--rank", options.rank,
      "Else GRADWIRE_RANK, RANK, srun's SLURM_PROCID, JOB_COMPLETION_INDEX, or a free one");
  app.add_option("--world-size", options.world_size,
                 "Else GRADWIRE_WORLD_SIZE, WORLD_SIZE or SLURM_NTASKS");
  app.add_option("--site-name", options.site_name,
                 "What the status page calls this worker; else GRADWIRE_SITE_NAME");
}

// `whose` is for the help, which says whose token to give.
inline void AddConnectionFlags(CLI::App& app, GroupOptions& options, std::string& token_file,
                               const std::string& whose = "your") {
  const auto add = [&](const char* name, auto& value, const std::string& help) {
    return app.add_option(name, value, help)->group("Connection");
  };
  add("--server", options.server, "HOST:PORT; else GRADWIRE_SERVER, else 127.0.0.1:7070");
  add("--timeout", options.timeout_seconds, "Seconds to wait without progress")
      ->check(CLI::PositiveNumber);
  add("--token-file", token_file, "A file with " + whose + " token; else GRADWIRE_TOKEN");
  add("--tls-ca", options.security.tls_ca, "Use TLS and trust this authority; or GRADWIRE_TLS_CA");
  add("--tls-cert", options.security.tls_cert, "A client certificate; or GRADWIRE_TLS_CERT");
  add("--tls-key", options.security.tls_key, "Its private key; or GRADWIRE_TLS_KEY");
  app.add_flag("--tls", options.security.tls, "Use TLS and trust the system's authorities")
      ->group("Connection");
}

inline absl::Status ApplyTokenFile(const std::string& token_file, GroupOptions& options) {
  if (token_file.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(options.security.token, ReadToken(token_file));
  return absl::OkStatus();
}

}  // namespace gradwire
