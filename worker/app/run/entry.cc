#include "worker/app/run/entry.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "worker/app/data/digest.h"

namespace gradwire::app {
namespace {

// It passes over what follows from the optimizer, which the other settings cover.
absl::Status CheckFollows(const TrainingOptions& options, const std::optional<Recipe>& stored) {
  if (!stored) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(Recipe chosen,
                        ChooseRecipe(options, {.of_sgd = stored->rule == Rule::kAutoSgd}, stored));
  chosen.uplink.momentum = stored->uplink.momentum;
  return CheckSameSpec({.recipe = *stored}, {.recipe = chosen});
}

bool AllHaveTold(const Census& census) {
  return std::ranges::all_of(census.sites,
                             [](const auto& site) { return site.second.examples != 0; });
}

}  // namespace

void LeaveAsFailed::operator()(Group* group) const {
  group->CloseAfterFailure();
  delete group;
}

absl::StatusOr<JoinedGroup> JoinGroup(const GroupOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Group> group, Group::Connect(options));
  return JoinedGroup(group.release());
}

absl::StatusOr<DataPart> Entry::TakePart(std::span<const int64_t> labels, uint64_t seed) {
  ABSL_ASSIGN_OR_RETURN(DataPart part,
                        DataPart::Create(labels, portion.split, portion.part, portion.parts, seed));
  if (!portion.split.has_equal_parts()) portion.examples = part.size();
  if (options.data_size) options.data_size = portion.examples;
  return part;
}

// A rank that has told the census nothing is a program of the user's, which counts its batches if
// it counts at all.
std::optional<uint64_t> Entry::StepExamples(const Recipe& recipe, size_t batch_size) const {
  if (recipe.aggregation == Aggregation::kVote) return std::nullopt;
  if (!recipe.automatic() && recipe.aggregation == Aggregation::kWeightedMean)
    return portion.examples;
  if (!run.census) return recipe.automatic() ? std::optional(batch_size) : std::nullopt;
  return AllHaveTold(*run.census) ? portion.examples : batch_size;
}

absl::StatusOr<Entry> Enter(Group& group, const Entrant& entrant) {
  SiteData data = entrant.data;
  data.division = DivisionOf(entrant.split, entrant.seed);
  const uint64_t fingerprint = Digest(
      {absl::StrCat(data.examples, " ", data.division, " ", entrant.seed, " "), entrant.settings});
  Entry entry;
  const auto enter_as = [&](uint64_t known_as) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(TrainingOptions asking, entrant.options(std::nullopt));
    asking.resume = entrant.resume;
    asking.fingerprint = known_as;
    ABSL_ASSIGN_OR_RETURN(entry.run, EnterRun(group, asking, data));
    ABSL_ASSIGN_OR_RETURN(entry.options, entrant.options(entry.run.recipe));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(enter_as(fingerprint));
  // The fingerprint cannot cover the recipe, because flags that are not given take the run's.
  if (!entrant.resume && !CheckFollows(entry.options, entry.run.recipe).ok())
    ABSL_RETURN_IF_ERROR(enter_as(Digest({absl::StrCat(fingerprint), " with another recipe"})));
  if (const absl::Status follows = CheckFollows(entry.options, entry.run.recipe); !follows.ok()) {
    return Refused(
        "this worker does not match the run that it is to go on with: ", follows.message(),
        "; leave that flag out, or give all sites --resume no to begin a new run");
  }
  entry.options.resume = true;
  entry.options.examples_optional = true;
  entry.options.fingerprint = fingerprint;
  ABSL_ASSIGN_OR_RETURN(entry.portion, PortionOf(data, entrant.split, group.rank(),
                                                 group.world_size(), entry.run.census));
  // A program of the user's may weigh itself by the size of its data.
  if (entry.run.census && !AllHaveTold(*entry.run.census))
    entry.options.data_size = entry.portion.examples;
  return entry;
}

std::string AlreadyFinishedText(const std::string& job, uint64_t rounds) {
  return absl::StrCat("job ", Quote(job), " has already finished ", rounds,
                      " rounds; --resume no would train a new run\n");
}

}  // namespace gradwire::app
