// A table of experience on the server, which all workers of a job share; see docs/replay.md.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/experience.h"
#include "gradwire/group.h"

namespace gradwire {

namespace client {
class TableClient;
}

// What an append does to a table that is at a limit.
enum class WhenFull : uint8_t { kEvict, kWait };

struct ReplayOptions {
  int sample_batch_size = 8;
  // The table's limits; 0 or less is unbounded. The first worker to give one fixes it, another
  // value is refused, and without one a worker accepts the table's.
  std::optional<int64_t> limit = std::nullopt;
  std::optional<int64_t> limit_bytes = std::nullopt;
  experience::Packing packing = experience::Packing::kPadded;
  // Makes this worker's draws repeatable. Ranks that share a seed still draw differently.
  std::optional<uint64_t> seed = std::nullopt;
  // Fixed for the table as its limits are. A table for which nobody gives it evicts.
  std::optional<WhenFull> when_full = std::nullopt;
  // Fields of the user's own, beyond those that a batch declares.
  experience::Declared fields = {};
};

struct AppendOptions {
  // One an item. Without them, the items get the highest in the table.
  std::span<const double> priorities = {};
  // One label an item. The items of this batch that share one are a group, and are stored side by
  // side. Without them, each item is a group. A label and a version that a group in the table has
  // are refused.
  std::span<const int64_t> groups = {};
  std::optional<uint64_t> version = std::nullopt;  // Of the policy that made the items.
  // How long to wait for room. By default, the group's timeout.
  std::optional<double> wait_seconds = std::nullopt;
};

struct TakeOptions {
  int groups = 1;
  uint64_t min_version = 0;  // Groups of lower versions are dropped.
  // How long to wait for that many. By default, the group's timeout.
  std::optional<double> wait_seconds = std::nullopt;
};

struct SampleOptions {
  std::optional<int> count = std::nullopt;  // By default, sample_batch_size.
  // How long to wait for the table to hold that many. By default, the group's timeout.
  std::optional<double> wait_seconds = std::nullopt;
  // If set, draws by priority and with replacement, and gives importance weights with this
  // exponent.
  std::optional<double> importance_exponent = std::nullopt;
};

struct Sampled {
  experience::Experience batch;  // Without fields if there are no items.
  std::vector<uint64_t> ids;
  std::vector<double> weights;  // Only when drawn by priority. At most 1.
};

// docs/replay.md explains these.
struct TableStats {
  uint64_t items = 0;
  uint64_t bytes = 0;
  uint64_t limit = 0;
  uint64_t limit_bytes = 0;
  uint64_t appended = 0;
  uint64_t sampled = 0;
  uint64_t evicted = 0;
  uint64_t waits = 0;
  uint64_t groups = 0;
  uint64_t taken_groups = 0;
  uint64_t stale_groups = 0;
};

// Thread-safe. A change is applied once, however often the connection breaks, and one that is
// refused leaves the table as it was. Every array in a result has an owner.
class ReplayBuffer {
 public:
  // Creates the table if it is new.
  static absl::StatusOr<std::unique_ptr<ReplayBuffer>> Open(Group& group, const std::string& table,
                                                            const ReplayOptions& options = {});
  ~ReplayBuffer();

  // Splits the batch into items, whose ids count up from the one returned. Without `priorities`
  // they get the highest in the table.
  absl::StatusOr<uint64_t> Append(const experience::Experience& batch,
                                  std::span<const double> priorities = {});
  absl::StatusOr<uint64_t> AppendGroups(const experience::Experience& batch,
                                        const AppendOptions& options);

  // Takes the oldest groups out of the table, whole. The batch's info gains each item's group_id,
  // its group_index within the batch, and its policy_version or -1. If the answer is lost, the next
  // call gets the same groups.
  absl::StatusOr<Sampled> Take(const TakeOptions& options);

  absl::StatusOr<Sampled> Sample(const SampleOptions& options = {});
  // Oldest first; a negative index counts from the newest. kOutOfRange beyond either end.
  absl::StatusOr<experience::Experience> At(int64_t index);

  // The ids of this learner's batches in one shuffled pass. When every learner has called it once,
  // they cover, in equally many batches, the items that the table held when the first did.
  //
  // Given the group's rank and world size, ranks that have left get no share, and a second pass
  // waits until the others have begun one.
  absl::StatusOr<std::vector<std::vector<uint64_t>>> BeginPass(int learner, int learners);
  // Collates those of the items that are still there.
  absl::StatusOr<Sampled> Read(std::span<const uint64_t> ids);

  // Passes over items that are gone.
  absl::Status Prioritize(std::span<const uint64_t> ids, std::span<const double> priorities);
  // Over all the table's items, whoever appended them. `field` must be "advantages".
  absl::Status Normalize(std::string_view field);
  absl::Status Clear();
  absl::StatusOr<TableStats> Describe();

  const ReplayOptions& options() const { return options_; }

 private:
  ReplayBuffer(const ReplayOptions& options, std::unique_ptr<client::TableClient> table_client);

  ReplayOptions options_;
  std::unique_ptr<client::TableClient> table_client_;
};

}  // namespace gradwire
