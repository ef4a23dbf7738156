#include "server/shards/slice_host.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/strip.h"
#include "common/base/clock.h"
#include "proto/policy.h"
#include "server/shards/command_format.h"

namespace gradwire::server {
namespace {

// No exchange can have such names.
constexpr std::array<std::string_view, 4> kLogPrefixes = {"#slice-setup/", "#slice-prepared/",
                                                          "#slice/", "#slice-history/"};

}  // namespace

std::string SliceHost::NameOf(const v1::SliceName& name) {
  return absl::StrCat(name.placement(), "/", name.exchange());
}

absl::StatusOr<std::shared_ptr<SliceHost>> SliceHost::Add(Runtime& runtime,
                                                          const std::shared_ptr<Job>& job,
                                                          const std::string& name) {
  return job->FindOrAdd<SliceHost>(
      "slice", name, [&](size_t) { return std::make_shared<SliceHost>(runtime, job, name); });
}

absl::StatusOr<std::shared_ptr<SliceHost>> SliceHost::Find(const std::shared_ptr<Job>& job,
                                                           const v1::SliceName& name) {
  return job->FindOrAdd<SliceHost>(
      "slice", NameOf(name), [&](size_t) -> absl::StatusOr<std::shared_ptr<SliceHost>> {
        return Refused("it has no slice of exchange ", Quote(name.exchange()),
                       ": it came back without its state");
      });
}

absl::Status SliceHost::Recover(Runtime& runtime) {
  return ForEachStoredJob(
      runtime, LogKind::kExchange, [&](const auto& job, const auto& names) -> absl::Status {
        for (std::string_view name : names) {
          if (!absl::ConsumePrefix(&name, kLogPrefixes[0])) continue;
          ABSL_ASSIGN_OR_RETURN(const auto host, Add(runtime, job, std::string(name)));
          // One that has been dropped is refused.
          if (absl::Status sound = host->CheckAtStart();
              !sound.ok() && !absl::IsFailedPrecondition(sound))
            return sound;
        }
        return absl::OkStatus();
      });
}

// The leader's exchange waits for its own slice, so the two do not share threads.
SliceHost::SliceHost(Runtime& runtime, std::shared_ptr<Job> job, std::string name)
    : HostedPart(runtime, std::move(job), runtime.bulk_executor, &runtime.memory),
      name_(std::move(name)) {}

absl::StatusOr<SliceContext> SliceHost::OpenLogs() {
  ABSL_RETURN_IF_ERROR(job().closed());
  for (size_t i = 0; i < logs_.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(logs_[i],
                          OpenLog(LogKind::kExchange, absl::StrCat(kLogPrefixes[i], name_)));
  }
  return SliceContext{LedgerContextFor(runtime(), job(), *logs_[2], *logs_[3]), *logs_[0],
                      *logs_[1]};
}

absl::StatusOr<bool> SliceHost::Read() {
  ABSL_ASSIGN_OR_RETURN(const SliceContext context, OpenLogs());
  ABSL_ASSIGN_OR_RETURN(slice_, Slice::Load(context));
  return true;
}

void SliceHost::Drop(const absl::Status& /*status*/) {
  slice_.reset();
  uploaders_.clear();
  logs_ = {};
}

absl::Status SliceHost::Checked(const absl::Status& status) {
  if (!absl::IsInternal(status)) return status;
  Unload();
  return Refused("it cannot use its state: ", job().Explain(status).message());
}

void SliceHost::Stage(const void* stream, v1::Stage stage, v1::UseShardRequest chunk,
                      Answer<std::optional<v1::Partial>> answer) {
  Post([this, stream, stage = std::move(stage), chunk = std::move(chunk),
        answer = std::move(answer)]() mutable {
    if (const absl::Status loaded = Load().status(); !loaded.ok()) return answer(Checked(loaded));
    if (chunk.has_stage()) uploaders_[stage.rank()] = stream;
    if (uploaders_[stage.rank()] != stream)
      return answer(absl::UnavailableError("a later stream has replaced this one"));
    if (chunk.has_stage() && !chunk.has_digest())
      return answer(slice_->InterruptUpload(stage.rank()));
    const absl::StatusOr<bool> whole = slice_->Stage(stage, std::move(chunk));
    if (!whole.ok()) job().metrics().CountRefusedPush();
    if (!whole.ok()) return answer(whole.status());
    answer(*whole ? std::optional(v1::Partial()) : std::nullopt);
  });
}

void SliceHost::Download(v1::Download download, Answer<SharedBytes> answer) {
  Post([this, download = std::move(download), answer = std::move(answer)]() mutable {
    const absl::Status loaded = Load().status();
    answer(loaded.ok() ? slice_->Download(download, SteadyNow()) : Checked(loaded));
  });
}

void SliceHost::Obey(stored::v1::Command command, std::vector<std::string_view> parts,
                     SharedBytes owner, Answer<std::string> answer) {
  Post([this, command = std::move(command), parts = std::move(parts), owner = std::move(owner),
        answer = std::move(answer)]() mutable {
    const auto obey = [&]() -> absl::StatusOr<std::string> {
      if (command.has_install() || command.has_drop()) {
        Unload();
        ABSL_ASSIGN_OR_RETURN(const SliceContext context, OpenLogs());
        ABSL_RETURN_IF_ERROR(command.has_drop()
                                 ? Slice::Drop(context)
                                 : Slice::Install(context, command.install(), parts));
        if (command.has_install()) ABSL_RETURN_IF_ERROR(Load().status());
        return Pack(stored::v1::Report());
      }
      ABSL_RETURN_IF_ERROR(Load().status());
      return slice_->Obey(command, parts, SteadyNow());
    };
    absl::StatusOr<std::string> report = obey();
    answer(report.ok() ? std::move(report) : Checked(report.status()));
  });
}

void SliceHost::OnTick() {
  if (slice_) slice_->Expire(SteadyNow());
}

// A shard does not know who is live.
bool SliceHost::InUse(bool /*attended*/) const {
  return SteadyNow() - last_used() < runtime().lease || slice_->has_unstored_round();
}

}  // namespace gradwire::server
