#include "server/cli/commands.h"

#include <filesystem>
#include <iostream>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "common/base/safetensors.h"
#include "google/protobuf/json/json.h"
#include "proto/policy.h"
#include "server/cli/export.h"

namespace gradwire::jobs {
namespace {

using Stub = JobsClient::Stub;

// For calls that take as long as the disk does. The connection's keepalive still finds a dead
// server.
JobsClient Patient(const Request& request) { return {request.endpoint, absl::Hours(24)}; }

absl::StatusOr<std::string> ChosenExchange(const Request& request) {
  if (!request.exchange.empty()) return request.exchange;
  ABSL_ASSIGN_OR_RETURN(const v1::JobInfo job, request.client().Get(request.job));
  std::vector<std::string> found;
  for (const v1::ExchangeInfo& exchange : job.exchanges()) {
    if (exchange.spec().kind() == v1::EXCHANGE_KIND_WEIGHTS) found.push_back(exchange.name());
  }
  if (found.empty()) return Refused("job ", Quote(request.job), " holds no weights");
  if (found.size() > 1)
    return Invalid("job ", Quote(request.job), " has several models; give --exchange");
  return found[0];
}

}  // namespace

absl::Status List(const Request& request) {
  ABSL_ASSIGN_OR_RETURN(const v1::ListJobsResponse list, request.client().List());
  const auto row = [](const auto&... cells) {
    std::cout << absl::StrFormat("%-24s %-8s %-16s %10s %12s\n", absl::StrCat(cells)...);
  };
  row("JOB", "WORKERS", "EXCHANGE", "ROUNDS", "ELEMENTS");
  for (const v1::JobInfo& job : list.jobs()) {
    if (job.shard() > 0) {
      row(job.name(), "-", absl::StrCat("(shard of ", job.shards(0), ")"), "-", "-");
      continue;
    }
    const std::string workers = absl::StrCat(job.live_ranks_size(), "/", job.policy().world_size());
    if (job.exchanges().empty()) row(job.name(), workers, "-", 0, 0);
    for (const v1::ExchangeInfo& exchange : job.exchanges()) {
      row(job.name(), workers, exchange.name(), exchange.version(), exchange.elements());
    }
  }
  return absl::OkStatus();
}

absl::Status Show(const Request& request) {
  ABSL_ASSIGN_OR_RETURN(const v1::JobInfo job, request.client().Get(request.job));
  google::protobuf::json::PrintOptions options;
  options.add_whitespace = true;
  options.always_print_fields_with_no_presence = true;
  options.preserve_proto_field_names = true;
  options.unquote_int64_if_possible = true;
  std::string json;
  ABSL_RETURN_IF_ERROR(google::protobuf::json::MessageToJsonString(job, &json, options));
  std::cout << json;
  return absl::OkStatus();
}

absl::Status Export(const Request& request) {
  ABSL_RETURN_IF_ERROR(CheckWritable(request.path));
  ABSL_ASSIGN_OR_RETURN(const std::string exchange, ChosenExchange(request));
  ABSL_ASSIGN_OR_RETURN(const auto exported, ExportWeights(request.endpoint, request.timeout,
                                                           request.job, exchange, request.round));
  std::vector<TensorView> tensors;
  for (size_t i = 0; i < exported.layout.size(); ++i) tensors.push_back(exported.weights.tensor(i));
  return WriteSafetensors(request.path, exported.layout, tensors,
                          {{"job", request.job}, {"rounds", absl::StrCat(exported.version)}});
}

absl::Status Restart(const Request& request) { return request.client().Restart(request.job); }

absl::Status Delete(const Request& request) { return request.client().Delete(request.job); }

absl::Status Set(const Request& request) {
  if (!request.world_size && !request.min_workers && request.ranks.empty())
    return Invalid("give --world-size, --min-workers or --remove-rank");
  v1::SetJobRequest set;
  set.set_job(request.job);
  if (request.world_size) set.set_world_size(*request.world_size);
  if (request.min_workers) set.set_min_workers(*request.min_workers);
  set.mutable_remove_ranks()->Assign(request.ranks.begin(), request.ranks.end());
  ABSL_ASSIGN_OR_RETURN(const auto change, request.client().Call(&Stub::SetJob, set));
  std::cout << "the job has " << change.policy().world_size() << " ranks, and a round needs "
            << Quorum(change.policy());
  if (!change.added_ranks().empty())
    std::cout << "; added rank " << absl::StrJoin(change.added_ranks(), ", ");
  if (!change.removed_ranks().empty())
    std::cout << "; removed rank " << absl::StrJoin(change.removed_ranks(), ", ");
  std::cout << "\n";
  return absl::OkStatus();
}

absl::Status RollBack(const Request& request) {
  v1::RollBackRequest back;
  back.set_job(request.job);
  back.set_round(request.round.value());
  ABSL_ASSIGN_OR_RETURN(*back.mutable_exchange(), ChosenExchange(request));
  return Patient(request).Call(&Stub::RollBack, back).status();
}

absl::Status Readmit(const Request& request) {
  v1::ReadmitRequest readmit;
  readmit.set_job(request.job);
  readmit.set_rank(request.ranks.at(0));
  return request.client().Call(&Stub::Readmit, readmit).status();
}

absl::Status Move(const Request& request) {
  ABSL_ASSIGN_OR_RETURN(const Endpoint to, Endpoint::Create(request.servers, {}));
  if (to.address() != request.endpoint.address())
    return Invalid("a job keeps its leader, so --to must start with ", request.endpoint.address());
  v1::MoveJobRequest move;
  move.set_job(request.job);
  *move.mutable_shards() = to.shards();
  return Patient(request).Call(&Stub::MoveJob, move).status();
}

absl::Status BackUp(const Request& request) {
  if (!request.endpoint.shards().empty())
    return Invalid("a backup is of one server; stop the workers, and back up each shard in turn");
  v1::BackUpRequest backup;
  std::error_code left_to_the_server;
  backup.set_folder(std::filesystem::absolute(request.path, left_to_the_server).string());
  return Patient(request).Call(&Stub::BackUp, backup).status();
}

absl::Status AddToken(const Request& request) {
  ABSL_RETURN_IF_ERROR(ValidateSiteName(request.name));
  ABSL_RETURN_IF_ERROR(ValidateName("job", request.job));
  v1::AddTokenRequest add;
  v1::SiteRole role = v1::SITE_ROLE_UNSPECIFIED;
  std::ignore = v1::SiteRole_Parse("SITE_ROLE_" + absl::AsciiStrToUpper(request.role), &role);
  add.mutable_identity()->set_name(request.name);
  add.mutable_identity()->set_job(request.job);
  add.mutable_identity()->set_role(role);
  *add.mutable_identity()->mutable_shards() = request.endpoint.shards();
  ABSL_ASSIGN_OR_RETURN(const auto added, request.client().Call(&Stub::AddToken, add));
  if (added.server_is_open())
    std::cerr
        << "warning: the server has no --token-file, so a caller without a token has every right\n";
  if (std::cout << added.token() << "\n" << std::flush) return absl::OkStatus();
  return Refused("cannot print the token; revoke it, and add it again");
}

absl::Status ListTokens(const Request& request) {
  ABSL_ASSIGN_OR_RETURN(const auto list, request.client().Call(&Stub::ListTokens, {}));
  std::cout << absl::StrFormat("%-24s %-24s %s\n", "NAME", "JOB", "ROLE");
  for (const v1::Identity& site : list.identities())
    std::cout << absl::StrFormat("%-24s %-24s %s\n", site.name(), site.job(),
                                 RoleName(site.role()));
  return absl::OkStatus();
}

absl::Status RevokeToken(const Request& request) {
  ABSL_RETURN_IF_ERROR(ValidateSiteName(request.name));
  v1::RevokeTokenRequest revoke;
  revoke.set_name(request.name);
  return request.client().Call(&Stub::RevokeToken, revoke).status();
}

}  // namespace gradwire::jobs
