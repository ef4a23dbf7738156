#include "server/exchange/aggregator.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/clock.h"
#include "proto/convert.h"
#include "proto/policy.h"

namespace gradwire::server {
namespace {

// The other workers show this text to their users.
absl::Status CheckSkipReason(std::string_view reason) {
  const auto printable = [](char c) { return c >= ' ' && c <= '~'; };
  if (reason.size() <= kMaxSkipReasonBytes && std::ranges::all_of(reason, printable))
    return absl::OkStatus();
  return Invalid("a skip reason takes up to ", kMaxSkipReasonBytes, " printable ASCII characters");
}

absl::Status CheckDensity(const CompressedTensor& tensor, size_t whole_size,
                          const Compressor& uplink, uint64_t round) {
  // The smallest form of a few signs is their floats.
  constexpr size_t kMostSignsAsFloats = 8;
  const MethodInfo& method = MethodOf(uplink);
  const auto* sparse = std::get_if<SparseForm>(&tensor.form);
  const bool has_values = sparse != nullptr
                              ? sparse->coding != ValueCoding::kSign && !sparse->values.empty()
                              : std::holds_alternative<DenseForm>(tensor.form);
  if (method.sends_signs() && has_values && tensor.size > kMostSignsAsFloats) {
    return Damaged("it has values, and the recipe allows only signs");
  }
  if (!method.sparse()) return absl::OkStatus();
  const size_t count = sparse != nullptr ? sparse->indices.size() : NonzeroIndices(tensor).size();
  const size_t most = EntriesToKeep(whole_size, DensityInRound(uplink, round));
  if (count <= most) return absl::OkStatus();
  return Damaged("it has ", count, " entries, and the recipe's density allows ", most);
}

stored::v1::Portion PortionOf(uint32_t rank, const PushedTensors& part) {
  stored::v1::Portion portion;
  portion.set_rank(rank);
  portion.set_examples(part.examples);
  portion.set_parameter_scale(part.parameter_scale);
  portion.set_buffer_scale(part.buffer_scale);
  return portion;
}

}  // namespace

absl::Status CheckPushedTensors(std::span<const CompressedTensor> tensors,
                                const ExchangeSpec& whole, uint64_t base_version) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorSpec& spec = whole.layout[i];
    absl::Status status;
    if (const double peak = Peak(tensors[i]); peak > kMaxPushMagnitude) {
      status = Damaged("a value of magnitude ", peak, " is over the limit of ", kMaxPushMagnitude);
    } else if (spec.role == Role::kParameter) {
      // The density only falls during warm-up, and the push was made no earlier than its base.
      status = CheckDensity(tensors[i], spec.size(), whole.recipe.uplink, base_version + 1);
    }
    if (!status.ok()) return InContext("bad payload: tensor " + Quote(spec.name), status);
  }
  return absl::OkStatus();
}

absl::Status Aggregator::CheckHead(const v1::Push& head) const {
  if (spec_.recipe.automatic() != head.has_pace())
    return Invalid("a push has a pace exactly when its exchange has an automatic rule");
  if (spec_.layout.empty() == head.layout().empty())
    return Invalid("a push has a layout exactly when its exchange has none");
  return absl::OkStatus();
}

absl::StatusOr<DecodedPush> Aggregator::Decode(v1::Push head, v1::Manifest manifest) const {
  ABSL_RETURN_IF_ERROR(CheckHead(head));
  return DecodedPush{.head = std::move(head), .manifest = std::move(manifest)};
}

std::map<uint32_t, v1::Manifest> Aggregator::Manifests() const {
  std::map<uint32_t, v1::Manifest> manifests;
  for (const auto& [rank, push] : pushes_) {
    if (push.manifest) manifests[rank] = *push.manifest;
  }
  return manifests;
}

absl::StatusOr<DecodedPush> Aggregator::Decode(Whole<v1::RunRequest> request) const {
  const absl::Time start = SteadyNow();
  DecodedPush push = {std::move(*request.head.mutable_push())};
  if (push.head.has_skip_reason()) {
    ABSL_RETURN_IF_ERROR(CheckSkipReason(push.head.skip_reason()));
    return push;
  }
  ABSL_RETURN_IF_ERROR(CheckHead(push.head));
  ABSL_ASSIGN_OR_RETURN(push.layout, FromProto(push.head.layout()));
  ABSL_RETURN_IF_ERROR(limits_.Check(push.layout));
  const Layout& layout = spec_.layout.empty() ? push.layout : spec_.layout;
  // A push that names its own layout may decode to many times its length.
  if (!push.layout.empty() && !working_memory_)
    ABSL_RETURN_IF_ERROR(memory_.Reserve(Ledger::WorkingBytes(push.layout)).status());
  ABSL_ASSIGN_OR_RETURN(push.tensors, DecodePayload(request.payload, layout));
  if (!spec_.stateless())
    ABSL_RETURN_IF_ERROR(CheckPushedTensors(push.tensors, spec_, push.head.base_version()));
  if (spec_.recipe.guard != 0) push.norms = NormsFrom(SquaredNormsOf(push.tensors, layout));
  uint64_t decoded_bytes = 0;
  for (const CompressedTensor& tensor : push.tensors) decoded_bytes += HeapBytes(tensor);
  ABSL_ASSIGN_OR_RETURN(push.memory, memory_.Reserve(decoded_bytes));
  // A payload that an earlier stream brought whole was counted then.
  if (request.head.offset() < request.bytes().size()) {
    metrics_.CountPayload(
        Direction::kUp,
        CountBits(push.tensors, layout, spec_.recipe.uplink.method, request.bytes().size()));
  }
  metrics_.ObserveCodec(CodecStage::kDecode, SecondsSince(start));
  return push;
}

absl::Status Aggregator::Add(uint32_t rank, DecodedPush push) {
  if (!push.layout.empty() && !working_memory_) {
    ABSL_ASSIGN_OR_RETURN(working_memory_, memory_.Reserve(Ledger::WorkingBytes(push.layout)));
  }
  skips_ += push.head.has_skip_reason() ? 1 : 0;
  pushes_.emplace(rank, std::move(push));
  return absl::OkStatus();
}

bool Aggregator::Remove(uint32_t rank) {
  const auto removed = pushes_.extract(rank);
  if (removed && removed.mapped().head.has_skip_reason()) --skips_;
  if (pushes_.empty()) working_memory_.reset();
  return !removed.empty();
}

void Aggregator::Clear() {
  last_incarnations_.clear();
  for (const auto& [rank, push] : pushes_) {
    if (push.head.has_model_checksum()) last_incarnations_.insert(push.incarnation);
  }
  pushes_.clear();
  skips_ = 0;
  working_memory_.reset();
}

std::map<uint32_t, uint32_t> Aggregator::Dissenters() const {
  std::map<uint32_t, std::vector<uint32_t>> holders;
  for (const auto& [rank, push] : pushes_) {
    if (push.head.has_model_checksum()) holders[push.head.model_checksum()].push_back(rank);
  }
  if (holders.size() < 2) return {};
  // A tie goes to a process that was in the last round too, and then to the lowest rank.
  const auto was_there = [&](uint32_t rank) {
    return last_incarnations_.contains(pushes_.at(rank).incarnation);
  };
  const auto most = std::ranges::max_element(holders, {}, [&](const auto& group) {
    return std::tuple(group.second.size(), std::ranges::any_of(group.second, was_there),
                      ~group.second[0]);
  });
  std::map<uint32_t, uint32_t> dissenters;
  for (const auto& [checksum, ranks] : holders) {
    if (checksum == most->first) continue;
    for (uint32_t rank : ranks) dissenters[rank] = most->second[0];
  }
  return dissenters;
}

std::optional<std::string> Aggregator::SkipReason() const {
  const auto& [first_rank, first] = *pushes_.begin();
  for (const auto& [rank, push] : pushes_) {
    if (push.head.has_skip_reason()) {
      return absl::StrCat("rank ", rank, " asked to skip it: ", push.head.skip_reason());
    }
    if (const absl::Status same = CheckSameLayout(first.layout, push.layout); !same.ok()) {
      return absl::StrCat("rank ", rank, " disagrees with rank ", first_rank, ": ", same.message());
    }
  }
  return std::nullopt;
}

bool Aggregator::all_last() const {
  return std::ranges::all_of(pushes_, [](const auto& push) { return push.second.head.last(); });
}

bool Aggregator::any_whole() const {
  return std::ranges::any_of(pushes_,
                             [](const auto& push) { return push.second.head.pace().whole(); });
}

AutoRound Aggregator::PlanResult(std::span<const stored::v1::Mark> marks,
                                 size_t contributors) const {
  uint64_t result_bytes = UINT64_MAX;
  Tempo tempo = {.steps = 0};
  bool any_idle = false;
  for (const stored::v1::Mark& mark : marks) {
    const v1::Push& head = pushes_.at(mark.rank()).head;
    // All ranks get the same result, so the slowest link sets its size.
    result_bytes = std::min(result_bytes, head.pace().result_bytes());
    any_idle |= head.idle();
    if (mark.guard().set_aside()) continue;
    tempo = {std::max<uint64_t>(tempo.steps, head.pace().steps()),
             std::max<uint64_t>(tempo.cycle_steps, head.pace().cycle_steps())};
  }
  OuterFactors factors = OuterFactorsFor(spec_.recipe.rule, tempo, contributors);
  // The workers have made again the progress that waits in the server's residual, so whole models
  // on top of it would overshoot. Once a rank is idle, the residual has that rank's model.
  if (any_whole() && !any_idle) factors.residual_decay = 0;
  return {factors, result_bytes, tempo.steps, all_last()};
}

RoundInput Aggregator::Combine(const std::map<uint32_t, stored::v1::Mark>& marks) const {
  const absl::Time start = SteadyNow();
  RoundInput input = {.layout = pushes_.begin()->second.layout};
  std::map<uint32_t, Verdict> verdicts;
  if (spec_.recipe.guard != 0) {
    std::map<uint32_t, PushNorms> norms;
    for (const auto& [rank, push] : pushes_) norms[rank] = push.norms;
    verdicts = Judge(spec_.recipe.guard, pushes_.begin()->second.head.round(), norms, marks);
  }
  // Ranks finish in different rounds. What each then still had to share counts as one rank's part.
  const bool idle_count = any_whole();
  std::vector<PushedTensors> pushed;
  for (const auto& [rank, push] : pushes_) {
    stored::v1::Mark& mark = input.marks.emplace_back();
    PushedTensors part = {push.tensors, push.head.examples()};
    if (const auto verdict = verdicts.find(rank); verdict != verdicts.end()) {
      *mark.mutable_guard() = verdict->second.record;
      part.parameter_scale = verdict->second.parameter_scale;
      part.buffer_scale = verdict->second.buffer_scale;
    }
    if (!mark.guard().set_aside() && (idle_count || !push.head.idle())) {
      pushed.push_back(part);
      if (push.manifest) input.portions.push_back(PortionOf(rank, part));
    }
    if (push.head.context_coding() && !spec_.stateless()) input.coding = Coding::kContext;
    mark.set_rank(rank);
    mark.set_round(push.head.round());
    mark.set_digest(push.head.digest());
    mark.set_sequence(push.head.sequence());
    if (push.head.has_model_checksum()) input.model_checksum = push.head.model_checksum();
  }
  input.last = all_last();
  if (spec_.recipe.automatic())
    input.automatic = PlanResult(input.marks, std::max<size_t>(pushed.size(), 1));
  if (pushes_.begin()->second.manifest) return input;
  input.aggregate = Aggregate(pushed, spec_.layout.empty() ? input.layout : spec_.layout,
                              spec_.recipe.aggregation);
  metrics_.ObserveCodec(CodecStage::kAggregate, SecondsSince(start));
  return input;
}

}  // namespace gradwire::server
