#include "server/shards/sharded_round.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/compression/bit_counts.h"
#include "common/round/aggregation.h"
#include "common/round/candidates.h"

namespace gradwire::server {
namespace {

// The candidates, whatever form they have travelled in.
SparseForm EntriesOf(const CompressedTensor& tensor) {
  if (const auto* sparse = std::get_if<SparseForm>(&tensor.form)) return *sparse;
  SparseForm entries = {NonzeroIndices(tensor)};
  std::vector<float> values(tensor.absent() ? 0 : tensor.size);
  if (!values.empty()) Expand(tensor, MutableView(values));
  for (uint32_t index : entries.indices) entries.values.push_back(values[index]);
  return entries;
}

}  // namespace

absl::StatusOr<std::map<uint32_t, PushNorms>> ShardedRound::Screen(
    const std::map<uint32_t, v1::Manifest>& pushes) {
  set_.BeginAttempt();
  ABSL_ASSIGN_OR_RETURN(const auto answers,
                        set_.Tell([&](size_t shard, stored::v1::Command& command) {
                          stored::v1::Screen& screen = *command.mutable_screen();
                          for (const auto& [rank, manifest] : pushes) {
                            stored::v1::StagedPush& push = *screen.add_pushes();
                            push.set_rank(rank);
                            push.set_digest(manifest.digests(static_cast<int>(shard)));
                          }
                          return ShardSet::Parts();
                        }));
  const size_t tensors = spec_.layout.size();
  std::map<uint32_t, PushNorms> screened;
  outlines_.clear();
  for (int place = 0; const auto& [rank, manifest] : pushes) {
    Outline outline = {
        std::vector<bool>(tensors),
        std::vector<float>(spec_.recipe.aggregation == Aggregation::kVote ? tensors : 0)};
    PushNorms sums;
    size_t staged = 0;
    for (const ShardSet::Answer& answer : answers) {
      if (place >= answer.report.screened_size()) return Damaged("a shard has left out a push");
      const stored::v1::Screened& slice = answer.report.screened(place);
      if (slice.present().size() != tensors ||
          std::cmp_not_equal(slice.peaks_size(), outline.peaks.size()))
        continue;
      staged += slice.staged() ? 1 : 0;
      sums.parameters += slice.squared_parameters();
      sums.buffers += slice.squared_buffers();
      for (size_t i = 0; i < tensors; ++i)
        outline.present[i] = outline.present[i] || slice.present()[i] != 0;
      for (int i = 0; i < slice.peaks_size(); ++i)
        outline.peaks[i] = std::max(outline.peaks[i], slice.peaks(i));
    }
    ++place;
    if (staged < set_.shards()) continue;
    screened[rank] = sums;
    outlines_[rank] = std::move(outline);
  }
  return screened;
}

absl::StatusOr<std::vector<CompressedTensor>> ShardedRound::Select(
    stored::v1::Propose propose, std::span<const std::optional<RoundSettings>> settings) {
  const Layout& layout = spec_.layout;
  std::vector<size_t> wanted(layout.size());
  std::vector<CompressedTensor> selected = Absent(layout);
  for (size_t i = 0; i < layout.size(); ++i) {
    if (const std::optional<RoundSettings>& of_tensor = settings[i])
      wanted[i] = EntriesToKeep(layout[i].size(), of_tensor->density);
    const size_t holders = std::clamp<size_t>(striping_.StripesOf(i).size(), 1, set_.shards());
    propose.add_counts(FirstAsk(wanted[i], holders));
  }
  do {
    stored::v1::Command command;
    *command.mutable_propose() = propose;
    ABSL_ASSIGN_OR_RETURN(const auto answers, set_.Tell(command));
    std::vector<std::vector<CompressedTensor>> candidates(set_.shards());
    for (size_t shard = 0; shard < set_.shards(); ++shard) {
      ABSL_ASSIGN_OR_RETURN(
          candidates[shard],
          DecodePayload(answers[shard].parts.empty() ? "" : answers[shard].parts[0],
                        striping_.LayoutOf(shard)));
    }
    for (size_t i = 0; i < layout.size(); ++i) {
      uint64_t& asked = (*propose.mutable_counts())[static_cast<int>(i)];
      if (asked == 0) continue;
      std::vector<CompressedTensor> slices;
      for (const std::vector<CompressedTensor>& of_shard : candidates)
        slices.push_back({of_shard[i].size, EntriesOf(of_shard[i])});
      SparseForm joined = std::get<SparseForm>(striping_.Join(i, slices).form);
      const auto holder_of = [stripes = striping_.StripesOf(i)](uint32_t index) {
        return std::prev(
                   std::ranges::upper_bound(stripes, size_t{index}, {}, &Striping::Stripe::begin))
            ->shard;
      };
      const bool certain = HoldLargest(joined, asked, wanted[i], holder_of);
      asked = certain ? 0 : wanted[i];
      if (certain)
        selected[i] = SelectAmong(std::move(joined), layout[i].size(), spec_.recipe.downlink,
                                  settings[i].value());
    }
  } while (std::ranges::any_of(propose.counts(), [](uint64_t count) { return count > 0; }));
  return selected;
}

absl::StatusOr<v1::Manifest> ShardedRound::Prepare(const RoundInput& input) {
  const Layout& layout = spec_.layout;
  stored::v1::Propose propose;
  propose.mutable_loaded()->Assign(input.loaded.begin(), input.loaded.end());
  propose.mutable_portions()->Assign(input.portions.begin(), input.portions.end());
  const Factors factors = input.automatic ? input.automatic->factors : Factors();
  propose.set_outer_rate(factors.rate);
  propose.set_residual_decay(factors.decay);
  std::vector<bool> present(layout.size());
  for (size_t i = 0; i < layout.size(); ++i) {
    std::vector<double> rates;
    for (const stored::v1::Portion& portion : input.portions) {
      const Outline& outline = outlines_.at(portion.rank());
      present[i] = present[i] || outline.present[i];
      if (!outline.peaks.empty()) rates.push_back(portion.parameter_scale() * outline.peaks[i]);
    }
    if (spec_.recipe.aggregation == Aggregation::kVote) propose.add_rates(VoteRate(rates));
  }
  for (const uint32_t i : input.loaded) present[i] = false;
  ABSL_ASSIGN_OR_RETURN(
      const std::vector<CompressedTensor> selected,
      Select(std::move(propose),
             SelectionFor(layout, spec_.recipe, present, set_.version() + 1, input.automatic)));

  const std::vector<std::vector<CompressedTensor>> slices = striping_.SplitAll(selected);
  ABSL_ASSIGN_OR_RETURN(
      const auto answers, set_.Tell([&](size_t shard, stored::v1::Command& command) {
        command.mutable_prepare()->set_context_coding(input.coding == Coding::kContext);
        return ShardSet::Parts{EncodePayload(slices[shard])};
      }));
  v1::Manifest manifest;
  manifest.set_context_coding(input.coding == Coding::kContext);
  for (const ShardSet::Answer& answer : answers) manifest.add_digests(answer.report.digest());
  return manifest;
}

absl::Status ShardedRound::PrepareSkip() {
  stored::v1::Command command;
  command.mutable_prepare()->set_skipped(true);
  return set_.Tell(command).status();
}

}  // namespace gradwire::server
