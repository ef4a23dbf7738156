// Calls to one replay table. Each call in progress has a connection to itself, so a sample that
// waits never holds up another thread's append.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "gradwire/v1/replay.pb.h"
#include "worker/client/session/counted_stream.h"
#include "worker/client/session/session.h"

namespace gradwire::client {

// Thread-safe.
class TableClient {
 public:
  TableClient(std::shared_ptr<Session> session, std::string table, uint64_t seed);
  TableClient(const TableClient&) = delete;
  TableClient& operator=(const TableClient&) = delete;
  ~TableClient();

  // Reconnects as needed. Gives a change its writer and sequence, and counts down a wait.
  // A take that fails is made again under the same sequence, which gets any groups that it took.
  absl::StatusOr<Whole<v1::UseResponse>> Call(Whole<v1::UseRequest> request);

  uint64_t NextSeed();
  bool has_begun_pass() const { return has_begun_pass_; }
  void NotePass() { has_begun_pass_ = true; }
  const Session& session() const { return *session_; }

 private:
  struct Connection {
    uint64_t writer;
    uint64_t sequence = 0;
    std::unique_ptr<CountedStream<v1::UseRequest, v1::UseResponse>> stream = nullptr;
    bool release_unanswered = false;
  };

  Connection TakeConnection(bool for_take);
  void Release(Connection& connection, Deadline& deadline);
  absl::Status Connect(Connection& connection, Deadline& deadline);

  const std::shared_ptr<Session> session_;
  const std::string table_;
  const uint64_t seed_;
  std::atomic<uint64_t> draws_ = 0;
  std::atomic<bool> has_begun_pass_ = false;
  absl::Mutex mutex_;
  // Takes have their own, idle_[1], since any other change would release a failed take's groups.
  std::array<std::vector<Connection>, 2> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::client
