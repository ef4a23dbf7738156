#include "server/shards/shard_state.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/compression/method.h"
#include "proto/convert.h"

namespace gradwire::server {

absl::Status ScatterState(std::span<const std::string> checkpoint, ShardSet& set) {
  const ExchangeSpec& spec = set.spec();
  const Striping& striping = set.striping();
  stored::v1::Exchange whole;
  if (checkpoint.size() != 2 + 2 * spec.layout.size() || !whole.ParseFromString(checkpoint[0]))
    return Damaged("the exchange's state is unreadable");
  if (MethodOf(spec.recipe.downlink).sparse() && spec.recipe.downlink.sample_fraction != 1)
    return Invalid("shards select exactly, so the downlink must have a sample_fraction of 1");
  std::vector<ShardSet::Parts> slices(set.shards(), ShardSet::Parts(checkpoint.size()));
  if (!checkpoint[1].empty()) {
    ABSL_ASSIGN_OR_RETURN(const auto weights, DecodePayload(checkpoint[1], spec.layout));
    const auto split = striping.SplitAll(weights);
    for (size_t shard = 0; shard < set.shards(); ++shard)
      slices[shard][1] = EncodePayload(split[shard]);
  }
  // The residual and the momentum of each tensor.
  for (size_t part = 2; part < checkpoint.size(); ++part) {
    if (checkpoint[part].empty()) continue;
    for (const Striping::Stripe& stripe : striping.StripesOf(part / 2 - 1))
      slices[stripe.shard][part].append(checkpoint[part], sizeof(float) * stripe.begin,
                                        sizeof(float) * stripe.size);
  }
  return set
      .Tell([&](size_t shard, stored::v1::Command& command) {
        stored::v1::SliceSetup& setup = *command.mutable_install();
        *setup.mutable_spec() = ToProto(spec);
        setup.set_shard(static_cast<uint32_t>(shard));
        setup.set_shards(static_cast<uint32_t>(set.shards()));
        stored::v1::Exchange record;
        *record.mutable_spec() = ToProto({spec.kind, striping.LayoutOf(shard), spec.recipe});
        record.set_version(whole.version());
        record.set_rollbacks(whole.rollbacks());
        record.set_lineage(whole.lineage());
        if (!checkpoint[1].empty()) record.set_initial_checksum(0);
        slices[shard][0] = record.SerializeAsString();
        return std::move(slices[shard]);
      })
      .status();
}

absl::StatusOr<std::vector<std::string>> GatherState(ShardSet& set) {
  const ExchangeSpec& spec = set.spec();
  const Striping& striping = set.striping();
  stored::v1::Command command;
  command.set_dump(true);
  ABSL_ASSIGN_OR_RETURN(const auto answers, set.Tell(command));
  ShardSet::Parts whole(2 + 2 * spec.layout.size());
  if (std::ranges::any_of(answers,
                          [&](const auto& answer) { return answer.parts.size() != whole.size(); }))
    return Damaged("a shard has left out some of its state");
  if (std::ranges::none_of(answers, [](const auto& answer) { return answer.parts[1].empty(); })) {
    std::vector<std::vector<CompressedTensor>> weights(set.shards());
    for (size_t shard = 0; shard < set.shards(); ++shard) {
      ABSL_ASSIGN_OR_RETURN(weights[shard],
                            DecodePayload(answers[shard].parts[1], striping.LayoutOf(shard)));
    }
    whole[1] = EncodePayload(striping.JoinAll(std::move(weights)));
  }
  for (size_t part = 2; part < whole.size(); ++part) {
    for (const Striping::Stripe& stripe : striping.StripesOf(part / 2 - 1)) {
      const std::string_view slice = answers[stripe.shard].parts[part];
      if (slice.size() < sizeof(float) * (stripe.begin_in_slice + stripe.size)) continue;
      whole[part].resize(sizeof(float) * spec.layout[part / 2 - 1].size());
      slice.copy(&whole[part][sizeof(float) * stripe.begin], sizeof(float) * stripe.size,
                 sizeof(float) * stripe.begin_in_slice);
    }
  }
  return whole;
}

}  // namespace gradwire::server
