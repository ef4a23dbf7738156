#include "server/shards/shard_set.h"

#include <algorithm>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "common/base/random.h"
#include "common/round/weights.h"
#include "server/shards/command_format.h"

namespace gradwire::server {
namespace {

std::vector<v1::RoundRange> Intersection(
    std::span<const v1::RoundRange> ranges,
    const google::protobuf::RepeatedPtrField<v1::RoundRange>& others) {
  std::vector<v1::RoundRange> common;
  for (const v1::RoundRange& range : ranges) {
    for (const v1::RoundRange& other : others) {
      if (other.first() > range.last() || other.last() < range.first()) continue;
      common.emplace_back().set_first(std::max(range.first(), other.first()));
      common.back().set_last(std::min(range.last(), other.last()));
    }
  }
  return common;
}

}  // namespace

ShardSet::ShardSet(ExchangeSpec spec, size_t shards, CallShards call)
    : spec_(std::move(spec)), striping_(spec_.layout, shards), call_(std::move(call)) {}

void ShardSet::SetPosition(Position position, std::string_view result_manifest) {
  position_.set_version(position.version);
  position_.set_rollbacks(position.rollbacks);
  position_.set_lineage(position.lineage);
  position_.set_abandoned_lineage(position.abandoned_lineage);
  // A skipped round has no manifest, and its slices have the digest 0.
  if (!last_result_.ParseFromString(result_manifest)) last_result_.Clear();
  last_result_.mutable_digests()->resize(static_cast<int>(shards()), 0);
}

absl::StatusOr<std::vector<ShardSet::Answer>> ShardSet::Tell(
    absl::FunctionRef<Parts(size_t, stored::v1::Command&)> fill) {
  std::vector<std::string> commands;
  for (size_t shard = 0; shard < shards(); ++shard) {
    stored::v1::Command command = position_;
    if (std::cmp_less(shard, last_result_.digests_size()))
      command.set_result_digest(last_result_.digests(static_cast<int>(shard)));
    const Parts parts = fill(shard, command);
    commands.push_back(Pack(command, std::vector<std::string_view>(parts.begin(), parts.end())));
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<SharedBytes> reports, call_(std::move(commands)));
  std::vector<Answer> answers(shards());
  for (size_t shard = 0; shard < shards(); ++shard) {
    answers[shard].owner = reports[shard];
    ABSL_ASSIGN_OR_RETURN(answers[shard].parts, Unpack(*reports[shard], answers[shard].report));
  }
  return answers;
}

absl::StatusOr<std::vector<ShardSet::Answer>> ShardSet::Tell(const stored::v1::Command& command) {
  return Tell([&](size_t /*shard*/, stored::v1::Command& own) {
    own.MergeFrom(command);
    return Parts();
  });
}

void ShardSet::BeginAttempt() { position_.set_attempt(RandomId()); }

absl::StatusOr<std::vector<ShardSet::Answer>> ShardSet::Look(const stored::v1::Look& look) {
  stored::v1::Command command;
  *command.mutable_look() = look;
  ABSL_ASSIGN_OR_RETURN(std::vector<Answer> answers, Tell(command));
  oldest_result_ = 0;
  kept_rounds_.assign(answers[0].report.kept_rounds().begin(),
                      answers[0].report.kept_rounds().end());
  for (const Answer& answer : answers) {
    oldest_result_ = std::max(oldest_result_, answer.report.oldest_result());
    kept_rounds_ = Intersection(kept_rounds_, answer.report.kept_rounds());
  }
  return answers;
}

absl::Status ShardSet::Confirm() { return Look({}).status(); }

absl::Status ShardSet::Shrink() {
  stored::v1::Command command;
  command.set_shrink(true);
  ABSL_RETURN_IF_ERROR(Tell(command).status());
  return Confirm();
}

absl::Status ShardSet::Drop() {
  stored::v1::Command command;
  command.set_drop(true);
  return Tell(command).status();
}

absl::StatusOr<ShardSet::Checksums> ShardSet::JoinChecksums(std::span<const Answer> answers) const {
  absl::crc32c_t crc{0};
  std::vector<uint32_t> hashes(spec_.layout.size());
  std::vector<int> next(shards());
  for (size_t tensor = 0; tensor < hashes.size(); ++tensor) {
    for (const Striping::Stripe& stripe : striping_.StripesOf(tensor)) {
      const auto& checksums = answers[stripe.shard].report.stripe_checksums();
      if (next[stripe.shard] >= checksums.size()) return Damaged("a shard has left out checksums");
      crc = absl::ConcatCrc32c(crc, absl::crc32c_t{checksums[next[stripe.shard]++]},
                               stripe.size * ByteWidth(HeldAs(spec_.layout[tensor].dtype)));
    }
    for (const Answer& answer : answers) {
      if (std::cmp_not_equal(answer.report.hashes_size(), hashes.size()))
        return Damaged("a shard has left out hashes");
      hashes[tensor] += answer.report.hashes(static_cast<int>(tensor));
    }
  }
  return Checksums{static_cast<uint32_t>(crc), BaseChecksumOf(hashes)};
}

absl::StatusOr<ShardSet::Checksums> ShardSet::ComputeChecksums() {
  stored::v1::Look look;
  look.set_checksums(true);
  ABSL_ASSIGN_OR_RETURN(const std::vector<Answer> answers, Look(look));
  return JoinChecksums(answers);
}

absl::StatusOr<ShardSet::Snapshot> ShardSet::TakeSnapshot(uint64_t round) {
  stored::v1::Look look;
  look.set_snapshot_round(round);
  ABSL_ASSIGN_OR_RETURN(const std::vector<Answer> answers, Look(look));
  ABSL_ASSIGN_OR_RETURN(const Checksums checksums, JoinChecksums(answers));
  Snapshot snapshot = {.checksum = checksums.crc};
  for (const Answer& answer : answers) snapshot.manifest.add_digests(answer.report.digest());
  return snapshot;
}

absl::Status ShardSet::SetFirstWeights(uint32_t rank, const v1::Manifest& manifest) {
  return Tell([&](size_t shard, stored::v1::Command& command) {
           command.mutable_first_weights()->set_rank(rank);
           command.mutable_first_weights()->set_digest(manifest.digests(static_cast<int>(shard)));
           return Parts();
         })
      .status();
}

}  // namespace gradwire::server
