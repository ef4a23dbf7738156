// A shard's ledger. It holds a slice, and follows the rounds that the leader has decided.
#include <utility>

#include "absl/status/status_macros.h"
#include "server/exchange/ledger.h"

namespace gradwire::server {

std::vector<std::string> Ledger::Dump() const {
  std::vector<std::string> parts = {Describe().SerializeAsString(),
                                    weights_ ? weights_->Encode() : ""};
  for (std::string_view part : downlink_.state().Parts()) parts.emplace_back(part);
  return parts;
}

absl::StatusOr<PreparedRound> Ledger::Prepare(std::span<const CompressedTensor> aggregate,
                                              std::span<const CompressedTensor> selected,
                                              OuterFactors factors, Coding coding) const {
  std::vector<CompressedTensor> unselected;
  for (size_t i = 0; i < aggregate.size(); ++i)
    unselected.push_back(selected[i].absent() ? downlink_.Unselected(i, aggregate[i])
                                              : selected[i]);
  PreparedRound round = {.result = Share(EncodePayload(unselected))};
  unselected.clear();
  const SharedBytes whole = round.result;
  ABSL_ASSIGN_OR_RETURN(const FinalResult final, Finalize(round.result, spec_.layout, coding));
  if (final.dropped_overflows) round.selected = *whole;
  round.result = final.payload;
  round.record = RoundRecord({}, CountBits(final.tensors, spec_.layout,
                                           spec_.recipe.downlink.method, round.result->size()));
  round.record.mutable_result()->set_round(version_ + 1);
  round.record.set_outer_rate(factors.rate);
  round.record.set_residual_decay(factors.residual_decay);
  if (downlink_.has_state()) round.aggregate = EncodePayload(aggregate);
  return round;
}

absl::Status Ledger::ApplyPrepared(const PreparedRound& round) {
  ABSL_RETURN_IF_ERROR(
      AsDamagedState(Apply(round.record, *round.result, round.aggregate, round.selected)));
  // Replaying this round would leave what was dropped in the residual.
  if (!round.selected.empty()) rounds_since_checkpoint_ = kMaxStoredRounds;
  return Commit(round.record, round.result, round.aggregate);
}

}  // namespace gradwire::server
