// The leader's steps in a round. Sums are each shard's own business. Only what belongs to a whole
// tensor comes together here: norms, a vote's magnitude, and which entries are the largest.
#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/random.h"
#include "common/compression/bit_counts.h"
#include "common/round/aggregation.h"
#include "server/shards/shard_set.h"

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

// Selection prefers the larger magnitude, and then the lower index.
using Precedence = std::pair<float, int64_t>;
Precedence PrecedenceOf(float value, size_t index) {
  return {std::fabs(value), -static_cast<int64_t>(index)};
}

// Whether no shard can have left out one of the first k. One that has listed all that it was asked
// for has left out only what comes after its last.
bool HoldLargest(std::span<const CompressedTensor> slices,
                 std::span<const Striping::Stripe> stripes, const SparseForm& joined, size_t asked,
                 size_t k) {
  std::optional<Precedence> first_cut;
  for (const Striping::Stripe& stripe : stripes.first(std::min(stripes.size(), slices.size()))) {
    const auto& listed = std::get<SparseForm>(slices[stripe.shard].form);
    if (listed.values.size() < asked) continue;
    size_t last = 0;
    for (size_t i = 0; i < listed.values.size(); ++i) {
      if (std::fabs(listed.values[i]) <= std::fabs(listed.values[last])) last = i;
    }
    const size_t index = listed.indices[last];
    const auto home = std::ranges::find_if(stripes, [&](const Striping::Stripe& other) {
      return other.shard == stripe.shard && index < other.begin_in_slice + other.size;
    });
    first_cut =
        std::max(first_cut, std::optional(PrecedenceOf(
                                listed.values[last], index - home->begin_in_slice + home->begin)));
  }
  if (asked >= k || !first_cut) return true;
  size_t certain = 0;
  for (size_t i = 0; i < joined.values.size(); ++i)
    certain += PrecedenceOf(joined.values[i], joined.indices[i]) >= *first_cut ? 1 : 0;
  return certain >= k;
}

}  // namespace

absl::StatusOr<std::map<uint32_t, ScreenedPush>> ShardSet::Screen(
    const std::map<uint32_t, v1::Manifest>& pushes) {
  position_.set_attempt(RandomId());
  ABSL_ASSIGN_OR_RETURN(const std::vector<Answer> answers,
                        Tell([&](size_t shard, stored::v1::Command& command) {
                          stored::v1::Screen& screen = *command.mutable_screen();
                          for (const auto& [rank, manifest] : pushes) {
                            stored::v1::StagedPush& push = *screen.add_pushes();
                            push.set_rank(rank);
                            push.set_digest(manifest.digests(static_cast<int>(shard)));
                          }
                          return Parts();
                        }));
  const size_t tensors = spec_.layout.size();
  std::map<uint32_t, ScreenedPush> screened;
  outlines_.clear();
  for (int place = 0; const auto& [rank, manifest] : pushes) {
    Outline outline = {
        std::vector<bool>(tensors),
        std::vector<float>(spec_.recipe.aggregation == Aggregation::kVote ? tensors : 0)};
    ScreenedPush sums;
    size_t staged = 0;
    for (const Answer& answer : answers) {
      if (place >= answer.report.screened_size()) return Damaged("a shard has left out a push");
      const stored::v1::Screened& slice = answer.report.screened(place);
      if (slice.present().size() != tensors ||
          std::cmp_not_equal(slice.peaks_size(), outline.peaks.size()))
        continue;
      staged += slice.staged() ? 1 : 0;
      sums.squared_norms.parameters += slice.squared_parameters();
      sums.squared_norms.buffers += slice.squared_buffers();
      if (std::cmp_equal(slice.sketch_size(), kSketchSize))
        sums.sketch += Sketch(slice.sketch().data(), kSketchSize);
      for (size_t i = 0; i < tensors; ++i)
        outline.present[i] = outline.present[i] || slice.present()[i] != 0;
      for (int i = 0; i < slice.peaks_size(); ++i)
        outline.peaks[i] = std::max(outline.peaks[i], slice.peaks(i));
    }
    ++place;
    if (staged < shards()) continue;
    screened[rank] = std::move(sums);
    outlines_[rank] = std::move(outline);
  }
  return screened;
}

// Each shard is first asked for a little more than its part, which is nearly always enough.
absl::StatusOr<std::vector<CompressedTensor>> ShardSet::Select(
    stored::v1::Propose propose, std::span<const std::optional<RoundSettings>> settings) {
  const Layout& layout = spec_.layout;
  std::vector<size_t> wanted(layout.size());
  std::vector<CompressedTensor> selected;
  for (size_t i = 0; i < layout.size(); ++i) {
    if (const std::optional<RoundSettings>& of_tensor = settings[i])
      wanted[i] = EntriesToKeep(layout[i].size(), of_tensor->density);
    const size_t holders = std::clamp<size_t>(striping_.StripesOf(i).size(), 1, shards());
    propose.add_counts(std::min(wanted[i], 3 * wanted[i] / (2 * holders) + 32));
    selected.push_back({layout[i].size(), AbsentForm{}});
  }
  do {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Answer> answers,
                          Tell([&](size_t /*shard*/, stored::v1::Command& command) {
                            *command.mutable_propose() = propose;
                            return Parts();
                          }));
    std::vector<std::vector<CompressedTensor>> candidates(shards());
    for (size_t shard = 0; shard < shards(); ++shard) {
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
      const CompressedTensor joined = striping_.Join(i, slices);
      if (!HoldLargest(slices, striping_.StripesOf(i), std::get<SparseForm>(joined.form), asked,
                       wanted[i])) {
        asked = wanted[i];
        continue;
      }
      asked = 0;
      selected[i] = SelectAmong(joined, spec_.recipe.downlink, settings[i].value());
    }
  } while (std::ranges::any_of(propose.counts(), [](uint64_t count) { return count > 0; }));
  return selected;
}

absl::StatusOr<v1::Manifest> ShardSet::Prepare(std::span<const stored::v1::Portion> portions,
                                               const std::optional<AutoRound>& automatic,
                                               Coding coding, std::span<const uint32_t> loaded) {
  const Layout& layout = spec_.layout;
  stored::v1::Propose propose;
  propose.mutable_loaded()->Assign(loaded.begin(), loaded.end());
  propose.mutable_portions()->Assign(portions.begin(), portions.end());
  const OuterFactors factors = automatic ? automatic->factors : OuterFactors();
  propose.set_outer_rate(factors.rate);
  propose.set_residual_decay(factors.residual_decay);
  std::vector<bool> present(layout.size());
  for (size_t i = 0; i < layout.size(); ++i) {
    std::vector<double> rates;
    for (const stored::v1::Portion& portion : portions) {
      const Outline& outline = outlines_.at(portion.rank());
      present[i] = present[i] || outline.present[i];
      if (!outline.peaks.empty()) rates.push_back(portion.parameter_scale() * outline.peaks[i]);
    }
    if (spec_.recipe.aggregation == Aggregation::kVote) propose.add_rates(VoteRate(rates));
  }
  for (const uint32_t i : loaded) present[i] = false;
  ABSL_ASSIGN_OR_RETURN(
      const std::vector<CompressedTensor> selected,
      Select(std::move(propose),
             SelectionFor(layout, spec_.recipe, present, position_.version() + 1, automatic)));

  const std::vector<std::vector<CompressedTensor>> slices = striping_.SplitAll(selected);
  ABSL_ASSIGN_OR_RETURN(const std::vector<Answer> answers,
                        Tell([&](size_t shard, stored::v1::Command& command) {
                          command.mutable_prepare()->set_context_coding(coding == Coding::kContext);
                          return Parts{EncodePayload(slices[shard])};
                        }));
  v1::Manifest manifest;
  manifest.set_context_coding(coding == Coding::kContext);
  for (const Answer& answer : answers) manifest.add_digests(answer.report.digest());
  return manifest;
}

absl::Status ShardSet::PrepareSkip() {
  return Tell([](size_t /*shard*/, stored::v1::Command& command) {
           command.mutable_prepare()->set_skipped(true);
           return Parts();
         })
      .status();
}

}  // namespace gradwire::server
