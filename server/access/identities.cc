#include "server/access/identities.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/rpc/token.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/access/own_token.h"

namespace gradwire::server {
namespace {

// Lets a server that needs no token tell a revoked one from one that is meant for another server.
constexpr std::string_view kSiteTokenPrefix = "gwsite_";

std::shared_ptr<Principal> SitePrincipal(const v1::Identity& identity, const Sha256Digest& token) {
  auto site = std::make_shared<Principal>();
  site->site = identity;
  site->token = token;
  return site;
}

absl::StatusOr<std::shared_ptr<Principal>> FromStored(const stored::v1::HashedToken& entry) {
  Sha256Digest token;
  if (entry.sha256().size() != token.size())
    return AsDamagedState(Damaged("a token's hash is unreadable"));
  std::ranges::copy(entry.sha256(), token.begin());
  return SitePrincipal(entry.identity(), token);
}

void AddStored(const Principal& site, stored::v1::Identities& stored) {
  stored::v1::HashedToken& entry = *stored.add_tokens();
  *entry.mutable_identity() = site.site.value();
  entry.mutable_sha256()->assign(site.token.begin(), site.token.end());
}

}  // namespace

absl::Status Identities::Recover() {
  ABSL_ASSIGN_OR_RETURN(const stored::v1::Identities stored, store_.tokens().Read());
  ByName sites;
  for (const stored::v1::HashedToken& entry : stored.tokens()) {
    ABSL_ASSIGN_OR_RETURN(sites[entry.identity().name()], FromStored(entry));
  }
  Adopt(std::move(sites));
  return absl::OkStatus();
}

bool Identities::SetServerToken(std::string_view token) {
  const absl::MutexLock lock(mutex_);
  if (token.empty() || SameDigest(HashToken(token), admin_->token)) return false;
  std::exchange(admin_, std::make_shared<Principal>())->revoked = true;
  admin_->token = HashToken(token);
  return std::exchange(needs_token_, true);
}

bool Identities::needs_token() const {
  const absl::ReaderMutexLock lock(mutex_);
  return needs_token_;
}

bool Identities::SetWorkerToken(std::string_view token, const Addresses& shards) {
  const absl::MutexLock lock(mutex_);
  if (token.empty() || (workers_ && SameDigest(HashToken(token), workers_->token))) return false;
  v1::Identity identity;
  identity.set_name(kAllWorkers);
  identity.set_role(v1::SITE_ROLE_WORKER);
  *identity.mutable_shards() = shards;
  const auto last = std::exchange(workers_, SitePrincipal(identity, HashToken(token)));
  if (last) last->revoked = true;
  return last != nullptr;
}

bool Identities::has_worker_token() const {
  const absl::ReaderMutexLock lock(mutex_);
  return workers_ != nullptr;
}

absl::StatusOr<std::shared_ptr<const Principal>> Identities::Find(
    std::optional<std::string_view> token, const std::optional<std::string>& certified) const {
  const Sha256Digest digest = HashToken(token.value_or(""));
  const absl::ReaderMutexLock lock(mutex_);
  if (certified) {
    if (const auto site = by_name_.find(*certified); site != by_name_.end()) return site->second;
    return absl::UnauthenticatedError(
        absl::StrCat("the client certificate names the site ", Quote(*certified),
                     ", which the server does not know or has revoked"));
  }
  if (const auto site = by_token_.find(digest); site != by_token_.end()) return site->second;
  if (workers_ && SameDigest(digest, workers_->token)) return workers_;
  const bool admitted = needs_token_ ? SameDigest(digest, admin_->token)
                                     : !token.value_or("").starts_with(kSiteTokenPrefix);
  if (admitted) return admin_;
  return TokenRefused(token.has_value());
}

Identities::ByName Identities::Copy() const {
  const absl::ReaderMutexLock lock(mutex_);
  return by_name_;
}

void Identities::Adopt(ByName sites) {
  const absl::MutexLock lock(mutex_);
  by_name_ = std::move(sites);
  by_token_.clear();
  for (const auto& [name, site] : by_name_) by_token_[site->token] = site;
}

absl::Status Identities::Commit(ByName sites) {
  stored::v1::Identities stored;
  for (const auto& [name, site] : sites) AddStored(*site, stored);
  ABSL_RETURN_IF_ERROR(
      InContext("the server cannot store the tokens", store_.tokens().Write(stored)));
  Adopt(std::move(sites));
  return absl::OkStatus();
}

absl::StatusOr<std::string> Identities::Add(const v1::Identity& identity) {
  ABSL_RETURN_IF_ERROR(ValidateSiteName(identity.name()));
  ABSL_RETURN_IF_ERROR(ValidateName("job", identity.job()));
  ABSL_RETURN_IF_ERROR(ValidateShards(identity.shards()));
  if (identity.role() == v1::SITE_ROLE_UNSPECIFIED || !v1::SiteRole_IsValid(identity.role()))
    return Invalid("the role must be worker, follower or admin");
  if (identity.name() == kAllWorkers)
    return Invalid("the name ", kAllWorkers, " stands for the holders of --worker-token-file");
  if (!needs_token()) {
    return Refused(
        "a token would protect nothing, as this server gives every right to a caller without one; "
        "start the server with --token-file");
  }
  ByName sites = Copy();
  if (sites.contains(identity.name()))
    return Refused("there is a token named ", Quote(identity.name()), " already; revoke it first");
  if (sites.size() >= kMaxIdentities)
    return OverLimit("the server is at its limit of ", kMaxIdentities, " tokens");
  ABSL_ASSIGN_OR_RETURN(const std::string secret, RandomToken());
  std::string token = absl::StrCat(kSiteTokenPrefix, secret);
  v1::Identity known = identity;
  known.DiscardUnknownFields();
  sites[identity.name()] = SitePrincipal(known, HashToken(token));
  ABSL_RETURN_IF_ERROR(Commit(std::move(sites)));
  return token;
}

absl::Status Identities::Revoke(const std::string& name) {
  ByName sites = Copy();
  const auto revoked = sites.extract(name);
  if (!revoked) return Refused("there is no token named ", Quote(name));
  ABSL_RETURN_IF_ERROR(Commit(std::move(sites)));
  revoked.mapped()->revoked = true;
  return absl::OkStatus();
}

stored::v1::Identities Identities::HashesOf(const std::string& job) const {
  stored::v1::Identities stored;
  for (const auto& [name, site] : Copy()) {
    if (site->site.value().job() == job) AddStored(*site, stored);
  }
  return stored;
}

absl::Status Identities::ReplaceOf(const std::string& job, const stored::v1::Identities& hashes) {
  if (google::protobuf::util::MessageDifferencer::Equals(HashesOf(job), hashes))
    return absl::OkStatus();
  const ByName before = Copy();
  ByName sites = before;
  std::erase_if(sites, [&](const auto& site) { return site.second->site.value().job() == job; });
  for (const stored::v1::HashedToken& entry : hashes.tokens()) {
    const std::string& name = entry.identity().name();
    ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Principal> site, FromStored(entry));
    // One that stays must keep its streams.
    const auto old = before.find(name);
    const bool stays = old != before.end() && old->second->token == site->token;
    if (entry.identity().job() != job || !sites.emplace(name, stays ? old->second : site).second)
      return Refused("it has a token named ", Quote(name), " for another job");
  }
  if (sites.size() > kMaxIdentities)
    return OverLimit("it is at its limit of ", kMaxIdentities, " tokens");
  ABSL_RETURN_IF_ERROR(Commit(sites));
  for (const auto& [name, site] : before) {
    if (const auto now = sites.find(name); now == sites.end() || now->second != site)
      site->revoked = true;
  }
  return absl::OkStatus();
}

std::vector<v1::Identity> Identities::Sites() const {
  std::vector<v1::Identity> sites;
  for (const auto& [name, site] : Copy()) sites.push_back(site->site.value());
  return sites;
}

}  // namespace gradwire::server
