// The rules for names and job policies, which both ends check.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "common/experience/fields.h"
#include "gradwire/v1/jobs.pb.h"

namespace gradwire {

inline constexpr size_t kMaxSkipReasonBytes = 1024;
// Of a replay table, so that their ids and priorities fit in one message.
inline constexpr size_t kMaxItemsInCall = experience::kMaxBatchItems;

// Names of jobs, exchanges and tables appear in logs, labels and pages, so they are plain: 1 to 128
// letters, digits and the marks "._-". `what` is one of those words.
absl::Status ValidateName(std::string_view what, std::string_view name);

// A site's name is for people: 1 to 128 bytes of UTF-8 without control characters.
absl::Status ValidateSiteName(std::string_view name);

// "follower", "worker" or "admin".
std::string_view RoleName(v1::SiteRole role);

absl::Status ValidatePolicy(const v1::JobPolicy& policy);
// Checks the names, the policy and the rank.
absl::Status ValidateJoin(const v1::Join& join);

// Names the first field in which `actual` differs from `expected`.
absl::Status CheckSamePolicy(const v1::JobPolicy& expected, const v1::JobPolicy& actual);

// The workers that a round samples, and the pushes that it needs.
size_t SampledWorkers(const v1::JobPolicy& policy);
size_t Quorum(const v1::JobPolicy& policy);

}  // namespace gradwire
