#include "gradwire/replay.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "common/base/bytes.h"
#include "common/base/random.h"
#include "common/experience/item_format.h"
#include "common/experience/selectors.h"
#include "proto/policy.h"
#include "worker/client/replay/table_client.h"
#include "worker/client/session/group_access.h"

namespace gradwire {
namespace {

using experience::Experience;

absl::Status CheckItemCount(std::string_view what, int64_t count, int64_t least) {
  if (count >= least && std::cmp_less_equal(count, kMaxItemsInCall)) return absl::OkStatus();
  return Invalid(what, " must be from ", least, " to ", kMaxItemsInCall, " items, not ", count);
}

// The items borrow from the response.
absl::StatusOr<std::vector<Experience>> ItemsOf(const Whole<v1::UseResponse>& response) {
  const auto& patch_bytes = response.head.items().patch_bytes();
  ByteReader payload(response.bytes());
  experience::Patches patches;
  for (int i = 0; i < std::min<int>(patch_bytes.size(), patches.size()); ++i) {
    ABSL_ASSIGN_OR_RETURN(patches.at(i), payload.Take(patch_bytes[i]));
  }
  ABSL_ASSIGN_OR_RETURN(const auto encoded,
                        experience::SeparateItems(payload.rest(), kMaxItemsInCall));
  std::vector<Experience> items;
  for (std::string_view bytes : encoded) {
    ABSL_ASSIGN_OR_RETURN(items.emplace_back(), patch_bytes.empty()
                                                    ? experience::DecodeItem(bytes)
                                                    : experience::DecodeItem(bytes, patches));
  }
  return items;
}

// Describes each item's group in its info.
absl::Status NoteGroups(const v1::Items& head, std::vector<Experience>& items,
                        std::vector<uint64_t>& ids) {
  for (int index = 0; index < head.groups_size(); ++index) {
    const v1::TakenGroup& group = head.groups(index);
    for (uint64_t i = 0; i < group.items(); ++i) {
      if (ids.size() >= items.size())
        return Damaged("the server gave too few items for its groups");
      experience::Fields& info = items[ids.size()].info;
      info["group_id"] = int64_t{group.label()};
      info["group_index"] = int64_t{index};
      info["policy_version"] = group.has_version() ? static_cast<int64_t>(group.version()) : -1;
      ids.push_back(group.first_id() + i);
    }
  }
  return absl::OkStatus();
}

// The places of the items, such that each group is where its first item was.
std::vector<size_t> OrderByGroup(std::span<const int64_t> groups, size_t items) {
  std::vector<size_t> order(items);
  std::iota(order.begin(), order.end(), 0);
  if (groups.empty()) return order;
  std::unordered_map<int64_t, size_t> firsts;
  for (size_t i = 0; i < items; ++i) firsts.try_emplace(groups[i], i);
  std::ranges::stable_sort(order, {}, [&](size_t i) { return firsts.at(groups[i]); });
  return order;
}

absl::StatusOr<double> WaitSeconds(const client::TableClient& table_client,
                                   std::optional<double> given) {
  const double wait = given.value_or(table_client.session().options().timeout_seconds);
  if (!(wait >= 0)) return Invalid("a call's wait must not be negative, not ", wait);
  return wait;
}

absl::StatusOr<Sampled> Fetch(client::TableClient& table_client, v1::UseRequest request,
                              experience::Packing packing) {
  const BufferPool::Scope buffers(table_client.session().buffers());
  ABSL_ASSIGN_OR_RETURN(const auto response, table_client.Call({std::move(request)}));
  ABSL_ASSIGN_OR_RETURN(auto items, ItemsOf(response));
  const v1::Items& head = response.head.items();
  Sampled sampled = {
      {}, {head.ids().begin(), head.ids().end()}, {head.weights().begin(), head.weights().end()}};
  ABSL_RETURN_IF_ERROR(NoteGroups(head, items, sampled.ids));
  if (!items.empty()) {
    // Nothing else holds the payload.
    const auto memory = std::const_pointer_cast<std::string>(response.payload);
    ABSL_ASSIGN_OR_RETURN(sampled.batch, experience::Collate(items, packing, memory));
  }
  return sampled;
}

absl::StatusOr<v1::Changed> Apply(client::TableClient& table_client, v1::Change change,
                                  double wait_seconds = 0) {
  Whole<v1::UseRequest> request;
  request.head.set_wait_seconds(wait_seconds);
  *request.head.mutable_change() = std::move(change);
  ABSL_ASSIGN_OR_RETURN(const auto response, table_client.Call(std::move(request)));
  return response.head.changed();
}

}  // namespace

absl::StatusOr<std::unique_ptr<ReplayBuffer>> ReplayBuffer::Open(Group& group,
                                                                 const std::string& table,
                                                                 const ReplayOptions& options) {
  ABSL_RETURN_IF_ERROR(ValidateName("table", table));
  ABSL_RETURN_IF_ERROR(CheckItemCount("sample_batch_size", options.sample_batch_size, 1));
  ABSL_RETURN_IF_ERROR(experience::CheckDeclared(options.fields));
  auto table_client = std::make_unique<client::TableClient>(
      client::GroupAccess::session(group), table, options.seed.value_or(RandomId()));
  v1::Change change;
  v1::TableLimits& limits = *change.mutable_limits();
  const auto bound = [](int64_t limit) {
    return static_cast<uint64_t>(std::max<int64_t>(0, limit));
  };
  if (options.limit) limits.set_items(bound(*options.limit));
  if (options.limit_bytes) limits.set_bytes(bound(*options.limit_bytes));
  if (options.when_full) limits.set_waits(options.when_full == WhenFull::kWait);
  ABSL_RETURN_IF_ERROR(Apply(*table_client, std::move(change)).status());
  return std::unique_ptr<ReplayBuffer>(new ReplayBuffer(options, std::move(table_client)));
}

ReplayBuffer::ReplayBuffer(const ReplayOptions& options,
                           std::unique_ptr<client::TableClient> table_client)
    : options_(options), table_client_(std::move(table_client)) {}

ReplayBuffer::~ReplayBuffer() = default;

absl::StatusOr<uint64_t> ReplayBuffer::Append(const Experience& batch,
                                              std::span<const double> priorities) {
  return AppendGroups(batch, {priorities});
}

absl::StatusOr<uint64_t> ReplayBuffer::AppendGroups(const Experience& batch,
                                                    const AppendOptions& options) {
  std::optional<Experience> declaring;
  if (!options_.fields.empty())
    declaring.emplace(batch).declared.insert(options_.fields.begin(), options_.fields.end());
  ABSL_ASSIGN_OR_RETURN(auto items,
                        experience::Split(declaring ? *declaring : batch, options_.packing));
  for (const auto& [what, count] : {std::pair("priorities", options.priorities.size()),
                                    std::pair("groups", options.groups.size())}) {
    if (count != 0 && count != items.size())
      return Invalid("there are ", count, " ", what, " for ", items.size(), " items");
  }
  Whole<v1::UseRequest> request;
  v1::Append& append = *request.head.mutable_change()->mutable_append();
  if (options.version) append.set_version(*options.version);
  std::vector<Experience> ordered;
  for (const size_t i : OrderByGroup(options.groups, items.size())) {
    ordered.push_back(std::move(items[i]));
    if (!options.priorities.empty()) append.add_priorities(options.priorities[i]);
    if (!options.groups.empty()) append.add_groups(options.groups[i]);
  }
  ABSL_ASSIGN_OR_RETURN(std::string payload, experience::EncodeItems(ordered));
  request.payload = Share(std::move(payload));
  ABSL_ASSIGN_OR_RETURN(const double wait, WaitSeconds(*table_client_, options.wait_seconds));
  request.head.set_wait_seconds(wait);
  ABSL_ASSIGN_OR_RETURN(const auto response, table_client_->Call(std::move(request)));
  return response.head.changed().first_id();
}

absl::StatusOr<Sampled> ReplayBuffer::Take(const TakeOptions& options) {
  if (options.groups < 1 || std::cmp_greater(options.groups, kMaxItemsInCall))
    return Invalid("groups must be from 1 to ", kMaxItemsInCall, ", not ", options.groups);
  ABSL_ASSIGN_OR_RETURN(const double wait, WaitSeconds(*table_client_, options.wait_seconds));
  v1::UseRequest request;
  request.set_wait_seconds(wait);
  v1::Take& take = *request.mutable_change()->mutable_take();
  take.set_groups(static_cast<uint32_t>(options.groups));
  take.set_min_version(options.min_version);
  return Fetch(*table_client_, std::move(request), options_.packing);
}

absl::StatusOr<Sampled> ReplayBuffer::Sample(const SampleOptions& options) {
  const int count = options.count.value_or(options_.sample_batch_size);
  ABSL_RETURN_IF_ERROR(CheckItemCount("a sample", count, 1));
  ABSL_ASSIGN_OR_RETURN(const double wait, WaitSeconds(*table_client_, options.wait_seconds));
  v1::UseRequest request;
  v1::Sample& sample = *request.mutable_sample();
  sample.set_count(static_cast<uint32_t>(count));
  sample.set_seed(table_client_->NextSeed());
  sample.set_wait_seconds(wait);
  if (options.importance_exponent) sample.set_importance_exponent(*options.importance_exponent);
  return Fetch(*table_client_, std::move(request), options_.packing);
}

absl::StatusOr<Experience> ReplayBuffer::At(int64_t index) {
  v1::UseRequest request;
  request.set_index(index);
  ABSL_ASSIGN_OR_RETURN(const auto response, table_client_->Call({std::move(request)}));
  ABSL_ASSIGN_OR_RETURN(const auto items, ItemsOf(response));
  if (items.size() != 1) return Damaged("the server gave ", items.size(), " items for one index");
  return experience::Owned(items[0]);
}

absl::StatusOr<std::vector<std::vector<uint64_t>>> ReplayBuffer::BeginPass(int learner,
                                                                           int learners) {
  if (learner < 0 || learner >= learners) {
    return Invalid("learner ", learner, " is out of range for ", learners, " learners");
  }
  v1::Change change;
  change.mutable_begin_pass()->set_learner(static_cast<uint32_t>(learner));
  change.mutable_begin_pass()->set_learners(static_cast<uint32_t>(learners));
  change.mutable_begin_pass()->set_seed(table_client_->NextSeed());
  change.mutable_begin_pass()->set_first(!table_client_->has_begun_pass());
  const v1::Join& join = table_client_->session().join();
  change.mutable_begin_pass()->set_by_rank(std::cmp_equal(learner, join.rank()) &&
                                           std::cmp_equal(learners, join.policy().world_size()));
  v1::Process& process = *change.mutable_begin_pass()->mutable_process();
  process.set_rank(join.rank());
  process.set_incarnation(join.incarnation());
  ABSL_ASSIGN_OR_RETURN(const double wait, WaitSeconds(*table_client_, std::nullopt));
  ABSL_ASSIGN_OR_RETURN(const v1::Changed pass, Apply(*table_client_, std::move(change), wait));
  table_client_->NotePass();
  const auto own = static_cast<uint32_t>(learner);
  const auto& absent = pass.absent();
  // The others have divided this pass among themselves while this learner was away.
  if (std::ranges::binary_search(absent, own)) return std::vector<std::vector<uint64_t>>();
  const auto place = learner - (std::ranges::lower_bound(absent, own) - absent.begin());
  if (place < 0 || place >= learners - absent.size())
    return Damaged("the server's pass does not fit its learners");
  auto batches = experience::PassBatches(pass.count(), pass.seed(), static_cast<size_t>(place),
                                         static_cast<size_t>(learners - absent.size()),
                                         static_cast<size_t>(options_.sample_batch_size));
  for (std::vector<uint64_t>& batch : batches) {
    for (uint64_t& id : batch) id += pass.first_id();
  }
  return batches;
}

absl::StatusOr<Sampled> ReplayBuffer::Read(std::span<const uint64_t> ids) {
  ABSL_RETURN_IF_ERROR(CheckItemCount("ids", std::ssize(ids), 0));
  v1::UseRequest request;
  request.mutable_read()->mutable_ids()->Assign(ids.begin(), ids.end());
  return Fetch(*table_client_, std::move(request), options_.packing);
}

absl::Status ReplayBuffer::Prioritize(std::span<const uint64_t> ids,
                                      std::span<const double> priorities) {
  ABSL_RETURN_IF_ERROR(CheckItemCount("ids", std::ssize(ids), 0));
  if (ids.size() != priorities.size()) {
    return Invalid("there are ", priorities.size(), " priorities for ", ids.size(), " ids");
  }
  v1::Change change;
  change.mutable_prioritize()->mutable_ids()->Assign(ids.begin(), ids.end());
  change.mutable_prioritize()->mutable_priorities()->Assign(priorities.begin(), priorities.end());
  return Apply(*table_client_, std::move(change)).status();
}

absl::Status ReplayBuffer::Normalize(std::string_view field) {
  v1::Change change;
  change.mutable_normalize()->set_field(PlainLine(field));
  return Apply(*table_client_, std::move(change)).status();
}

absl::Status ReplayBuffer::Clear() {
  v1::Change change;
  change.mutable_clear();
  return Apply(*table_client_, std::move(change)).status();
}

absl::StatusOr<TableStats> ReplayBuffer::Describe() {
  v1::UseRequest request;
  request.mutable_describe();
  ABSL_ASSIGN_OR_RETURN(const auto response, table_client_->Call({std::move(request)}));
  const v1::TableInfo& info = response.head.table();
  return TableStats{info.items(),    info.bytes(),        info.limit_items(), info.limit_bytes(),
                    info.appended(), info.sampled(),      info.evicted(),     info.waits(),
                    info.groups(),   info.taken_groups(), info.stale_groups()};
}

}  // namespace gradwire
