// Who a server lets in: the operator, the holders of the workers' token, and the sites that have
// been given their own.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/base/sha256.h"
#include "proto/policy.h"
#include "server/storage/store.h"

namespace gradwire::server {

inline constexpr size_t kMaxIdentities = 16384;
// The holders of --worker-token-file count as one site of this name, in every job.
inline constexpr std::string_view kAllWorkers = "(workers)";

struct Principal {
  // Empty for the server's admin, who has every right for every job.
  std::optional<v1::Identity> site = std::nullopt;
  Sha256Digest token = {};
  std::atomic<bool> revoked = false;

  bool Reaches(const std::string& job) const {
    return !site || site->job().empty() || site->job() == job;
  }
};

// Thread-safe, but the calls that change the sites use the store, and must come one at a time.
class Identities {
 public:
  // `store` outlives it.
  explicit Identities(Store& store) : store_(store) {}

  absl::Status Recover();

  // Revokes the last, if it is another, and says so. Without one, a call needs no token.
  bool SetServerToken(std::string_view token);
  bool needs_token() const;
  // The same for the workers' token, which can start jobs only on `shards`.
  bool SetWorkerToken(std::string_view token, const Addresses& shards);
  bool has_worker_token() const;

  // `certified` is the name in the client's certificate, if that has one.
  absl::StatusOr<std::shared_ptr<const Principal>> Find(
      std::optional<std::string_view> token, const std::optional<std::string>& certified) const;

  // Returns the new token. A server that needs none refuses.
  absl::StatusOr<std::string> Add(const v1::Identity& identity);
  absl::Status Revoke(const std::string& name);
  // For the shards of a job: its tokens as they are stored, and the call that takes them over.
  stored::v1::Identities HashesOf(const std::string& job) const;
  absl::Status ReplaceOf(const std::string& job, const stored::v1::Identities& hashes);
  // By name.
  std::vector<v1::Identity> Sites() const;

 private:
  using ByName = std::map<std::string, std::shared_ptr<Principal>>;

  ByName Copy() const;
  absl::Status Commit(ByName sites);
  void Adopt(ByName sites);

  Store& store_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<Principal> admin_ ABSL_GUARDED_BY(mutex_) = std::make_shared<Principal>();
  std::shared_ptr<Principal> workers_ ABSL_GUARDED_BY(mutex_);
  bool needs_token_ ABSL_GUARDED_BY(mutex_) = false;
  ByName by_name_ ABSL_GUARDED_BY(mutex_);
  // The time of a search can give away only a digest, from which no token follows.
  std::map<Sha256Digest, std::shared_ptr<Principal>> by_token_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
