// This worker's membership of a job.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "common/tensor/view.h"
#include "worker/client/options.h"
#include "worker/client/stats.h"

namespace gradwire {

namespace client {
class Driver;
class Session;
}  // namespace client

// Thread-safe, except that AllReduce is for one thread at a time. A group cannot be used in a
// forked child, where its calls fail at once.
class Group {
 public:
  // Joins the job, creating it if it is new. Waits for the server, but not for the other workers.
  static absl::StatusOr<std::unique_ptr<Group>> Connect(const GroupOptions& options);
  ~Group();

  int rank() const;
  int world_size() const;
  // Whether each round waits for every rank.
  bool awaits_all() const;
  Stats stats() const;
  // An error once the group is closed or the server has dismissed it, and in a forked child.
  absl::Status status() const;

  // Replaces `values` with their lossless mean over the round's contributors. All ranks must make
  // the same calls in the same order. If one has a non-finite value or another shape, all get an
  // error that names it, and `values` stay as they were.
  absl::Status AllReduce(MutableTensorView values, std::span<const int64_t> shape);

  // Leaves the job; calls in progress on this group and its exchanges fail. Destroying closes too.
  void Close();

 private:
  friend class Exchange;
  explicit Group(std::shared_ptr<client::Session> session);

  std::shared_ptr<client::Session> session_;
  std::unique_ptr<client::Driver> all_reduce_;
};

}  // namespace gradwire
