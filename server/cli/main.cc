// gradwire-jobs: lists, inspects, exports, restarts and deletes a server's jobs.
#include <iostream>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_format.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "common/base/program.h"
#include "common/base/safetensors.h"
#include "common/rpc/connection_flags.h"
#include "common/rpc/jobs_client.h"
#include "google/protobuf/json/json.h"
#include "server/cli/export.h"

namespace gradwire {
namespace {

struct JobsFlags {
  GroupOptions connection;
  std::string token_file;
  std::string job;
  std::string path;
  std::string exchange;
};

absl::Status List(const JobsClient& client) {
  ABSL_ASSIGN_OR_RETURN(const v1::ListJobsResponse list, client.List());
  const auto row = [](const auto&... cells) {
    std::cout << absl::StrFormat("%-24s %-8s %-16s %10s %12s\n", absl::StrCat(cells)...);
  };
  row("JOB", "WORKERS", "EXCHANGE", "ROUNDS", "ELEMENTS");
  for (const v1::JobInfo& job : list.jobs()) {
    const std::string workers = absl::StrCat(job.live_ranks_size(), "/", job.policy().world_size());
    if (job.exchanges().empty()) row(job.name(), workers, "-", 0, 0);
    for (const v1::ExchangeInfo& exchange : job.exchanges()) {
      row(job.name(), workers, exchange.name(), exchange.version(), exchange.elements());
    }
  }
  return absl::OkStatus();
}

absl::Status Show(const JobsClient& client, const std::string& name) {
  ABSL_ASSIGN_OR_RETURN(const v1::JobInfo job, client.Get(name));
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

absl::StatusOr<std::string> OnlyWeightsExchange(const JobsClient& client, const std::string& name) {
  ABSL_ASSIGN_OR_RETURN(const v1::JobInfo job, client.Get(name));
  std::vector<std::string> found;
  for (const v1::ExchangeInfo& exchange : job.exchanges()) {
    if (exchange.spec().kind() == v1::EXCHANGE_KIND_WEIGHTS) found.push_back(exchange.name());
  }
  if (found.empty()) return Refused("job ", Quote(name), " holds no weights");
  if (found.size() > 1) return Invalid("job ", Quote(name), " has several models; give --exchange");
  return found[0];
}

absl::Status Export(const Endpoint& endpoint, JobsFlags flags) {
  const absl::Duration timeout = absl::Seconds(flags.connection.timeout_seconds);
  ABSL_RETURN_IF_ERROR(CheckWritable(flags.path));
  if (flags.exchange.empty()) {
    ABSL_ASSIGN_OR_RETURN(flags.exchange, OnlyWeightsExchange({endpoint, timeout}, flags.job));
  }
  ABSL_ASSIGN_OR_RETURN(const auto exported,
                        ExportWeights(endpoint, timeout, flags.job, flags.exchange));
  std::vector<TensorView> tensors;
  for (size_t i = 0; i < exported.layout.size(); ++i) tensors.push_back(exported.weights.tensor(i));
  return WriteSafetensors(flags.path, exported.layout, tensors,
                          {{"job", flags.job}, {"rounds", absl::StrCat(exported.version)}});
}

absl::Status RunCommand(const std::string& command, JobsFlags flags) {
  ABSL_RETURN_IF_ERROR(ApplyTokenFile(flags.token_file, flags.connection));
  ABSL_ASSIGN_OR_RETURN(const Endpoint endpoint,
                        Endpoint::Create(ServerOrDefault(flags.connection.server),
                                         WithEnvironment(flags.connection.security)));
  const JobsClient client(endpoint, absl::Seconds(flags.connection.timeout_seconds));
  if (command == "list") return List(client);
  if (command == "show") return Show(client, flags.job);
  if (command == "export") return Export(endpoint, flags);
  return command == "restart" ? client.Restart(flags.job) : client.Delete(flags.job);
}

int JobsMain(int argc, char** argv) {
  JobsFlags flags;
  CLI::App app("Manages the jobs of a gradwire server", "gradwire-jobs");
  app.require_subcommand(1)->fallthrough();
  AddConnectionFlags(app, flags.connection, flags.token_file);
  const auto add_job_command = [&](const char* name, const char* help) {
    CLI::App* command = app.add_subcommand(name, help);
    command->add_option("job", flags.job, "The job's name")->required();
    return command;
  };
  app.add_subcommand("list", "List the jobs");
  add_job_command("show", "Print a job's policy, workers and exchanges as JSON");
  CLI::App* save = add_job_command("export", "Write a job's weights as safetensors");
  save->add_option("file", flags.path, "Where to write them")->required();
  save->add_option("--exchange", flags.exchange, "Which model, if the job has several");
  add_job_command("restart", "Discard a job's rounds and weights, and keep its policy");
  add_job_command("delete", "Remove a job and all that it has stored");
  if (const std::optional<int> code = ParseFlags(app, argc, argv)) return *code;
  SetUpProcess();
  return ExitStatus(app.get_name(), RunCommand(app.get_subcommands()[0]->get_name(), flags));
}

}  // namespace
}  // namespace gradwire

int main(int argc, char** argv) { return gradwire::JobsMain(argc, argv); }
