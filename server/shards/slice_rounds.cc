// A shard's steps in a round. Until the round is confirmed, none of them changes the ledger.
#include <array>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/exchange/disagreement.h"
#include "server/exchange/guard.h"
#include "server/shards/slice.h"

namespace gradwire::server {

void Slice::Screen(const stored::v1::Command& command, stored::v1::Report& report) {
  attempt_ = {command.attempt()};
  for (const stored::v1::StagedPush& push : command.screen().pushes()) {
    stored::v1::Screened& screened = *report.add_screened();
    const Staged* staged = FindStaged(push.rank(), push.digest());
    if (staged == nullptr || staged->first_weights) continue;
    attempt_.digests[push.rank()] = push.digest();
    screened.set_staged(true);
    if (whole_.recipe.guarded()) {
      const PushNorms squared = SquaredNormsOf(staged->tensors, layout());
      screened.set_squared_parameters(squared.parameters);
      screened.set_squared_buffers(squared.buffers);
    }
    if (whole_.recipe.automatic()) {
      const Sketch sketch = SketchOf(staged->tensors, layout());
      screened.mutable_sketch()->Assign(std::begin(sketch), std::end(sketch));
    }
    for (const CompressedTensor& tensor : staged->tensors) {
      screened.mutable_present()->push_back(tensor.absent() || tensor.replaces ? 0 : 1);
      if (whole_.recipe.aggregation == Aggregation::kVote)
        screened.add_peaks(tensor.replaces ? 0 : static_cast<float>(Peak(tensor)));
    }
  }
}

absl::Status Slice::Combine(const stored::v1::Propose& propose) {
  std::vector<PushedTensors> pushes;
  for (const stored::v1::Portion& portion : propose.portions()) {
    const auto digest = attempt_.digests.find(portion.rank());
    const Staged* staged =
        digest != attempt_.digests.end() ? FindStaged(digest->first, digest->second) : nullptr;
    if (staged == nullptr)
      return absl::UnavailableError(
          absl::StrCat("rank ", portion.rank(), " has replaced its push"));
    pushes.push_back(
        {staged->tensors, portion.examples(), portion.parameter_scale(), portion.buffer_scale()});
  }
  std::vector<CompressedTensor>& aggregate = attempt_.aggregate.emplace(
      Aggregate(pushes, layout(), whole_.recipe.aggregation, propose.loaded()));
  // A vote's magnitude follows from the whole tensors.
  for (int i = 0; i < propose.rates_size(); ++i) {
    auto* signs = std::get_if<SignForm>(&aggregate[i].form);
    if (signs != nullptr && propose.rates(i) > 0) signs->scale = propose.rates(i);
  }
  attempt_.factors = {propose.outer_rate(), propose.residual_decay()};
  return absl::OkStatus();
}

absl::StatusOr<std::string> Slice::Propose(const stored::v1::Propose& propose) {
  if (std::cmp_not_equal(propose.counts_size(), layout().size()) ||
      propose.rates_size() > propose.counts_size())
    return Invalid("the leader has another layout");
  if (!attempt_.aggregate) ABSL_RETURN_IF_ERROR(Combine(propose));
  std::string candidates = StartPayload();
  for (size_t i = 0; i < layout().size(); ++i) {
    const uint64_t count = propose.counts(static_cast<int>(i));
    const CompressedTensor& aggregate = attempt_.aggregate.value()[i];
    AppendRecord(count > 0 && !aggregate.absent()
                     ? ledger_->Candidates(i, aggregate, attempt_.factors, count)
                     : CompressedTensor{aggregate.size, AbsentForm{}},
                 candidates);
  }
  return candidates;
}

absl::Status Slice::Prepare(const stored::v1::Prepare& prepare, Log::Parts parts,
                            stored::v1::Report& report) {
  PreparedRound round;
  if (prepare.skipped()) {
    round.record.mutable_result()->set_round(ledger_->version() + 1);
    round.record.mutable_result()->set_skip_reason("");
    round.result = Share("");
  } else {
    if (!attempt_.aggregate || parts.size() != 1)
      return Invalid("a round is prepared after its proposal");
    ABSL_ASSIGN_OR_RETURN(const auto selected, DecodePayload(parts[0], layout()));
    ABSL_ASSIGN_OR_RETURN(
        round, ledger_->Prepare(*attempt_.aggregate, selected, attempt_.factors,
                                prepare.context_coding() ? Coding::kContext : Coding::kGolomb));
  }
  round.record.set_lineage(attempt_.id);
  if (context_.prepared.durable()) {
    const std::string record = round.record.SerializeAsString();
    ABSL_RETURN_IF_ERROR(context_.prepared.Replace(
        std::array<std::string_view, 4>{record, *round.result, round.aggregate, round.selected}));
  }
  report.set_digest(Crc32c(*round.result));
  prepared_ = std::move(round);
  return absl::OkStatus();
}

}  // namespace gradwire::server
