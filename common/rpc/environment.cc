#include "gradwire/group_options.h"

#include <cstdlib>
#include <initializer_list>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "common/base/errors.h"

namespace gradwire {
namespace {

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void FillText(std::string& setting, const char* name) {
  if (setting.empty()) setting = Variable(name);
}

absl::Status FillNumber(std::optional<int>& setting, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const std::string text = Variable(name);
    if (setting || text.empty()) continue;
    if (!absl::SimpleAtoi(text, &setting.emplace())) {
      return Invalid(name, " must be a whole number, not ", Quote(text));
    }
  }
  return absl::OkStatus();
}

// A batch script and salloc's shell have SLURM_PROCID too, which would make every process that they
// start rank 0. They have no step number, or one of Slurm's own, which lie just below 2^32.
bool OutsideSrun() {
  int32_t step = 0;
  return !Variable("SLURM_JOB_ID").empty() &&
         !(absl::SimpleAtoi(Variable("SLURM_STEP_ID"), &step) && step >= 0);
}

}  // namespace

std::string ServerOrDefault(const std::string& server) {
  std::string address = server;
  FillText(address, "GRADWIRE_SERVER");
  return address.empty() ? "127.0.0.1:7070" : address;
}

Security WithEnvironment(Security security) {
  FillText(security.token, "GRADWIRE_TOKEN");
  FillText(security.tls_ca, "GRADWIRE_TLS_CA");
  FillText(security.tls_cert, "GRADWIRE_TLS_CERT");
  FillText(security.tls_key, "GRADWIRE_TLS_KEY");
  // A value that cannot be read must not turn encryption off.
  const std::string flag = Variable("GRADWIRE_TLS");
  bool tls = false;
  if (!flag.empty() && (!absl::SimpleAtob(flag, &tls) || tls)) security.tls = true;
  return security;
}

absl::StatusOr<GroupOptions> WithEnvironment(GroupOptions options) {
  options.server = ServerOrDefault(options.server);
  options.security = WithEnvironment(std::move(options.security));
  FillText(options.site_name, "GRADWIRE_SITE_NAME");
  FillText(options.peer_address, "GRADWIRE_PEER_ADDRESS");
  FillText(options.peer_listen, "GRADWIRE_PEER_LISTEN");
  ABSL_RETURN_IF_ERROR(FillNumber(options.rank, {"GRADWIRE_RANK", "RANK"}));
  if (!OutsideSrun()) ABSL_RETURN_IF_ERROR(FillNumber(options.rank, {"SLURM_PROCID"}));
  ABSL_RETURN_IF_ERROR(FillNumber(options.rank, {"JOB_COMPLETION_INDEX"}));
  ABSL_RETURN_IF_ERROR(
      FillNumber(options.world_size, {"GRADWIRE_WORLD_SIZE", "WORLD_SIZE", "SLURM_NTASKS"}));
  return options;
}

}  // namespace gradwire
