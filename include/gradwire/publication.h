// Publishing a model as numbered versions, and following them without a rank; see
// docs/followers.md.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "gradwire/experience.h"
#include "gradwire/group.h"

namespace gradwire {

struct ModelTensor {
  std::string name;
  std::vector<int64_t> shape;
  experience::ElementType type = experience::ElementType::kFloat32;
  Role role = Role::kParameter;
  // These two are for a publisher. With the first, `type` is the tensor's own, and its values are
  // not to be rounded. That holds for every buffer.
  bool keeps_type = false;
  // Its names in the unwrapped model, if it is tied or they are not simply `name`.
  std::vector<std::string> state_names = {};
};

struct PublisherOptions {
  std::string name = "model";  // Each model of a job needs its own.
  int threads = 1;
  // Publishes these weights even if they do not go on from the job's.
  bool replace = false;
};

// It keeps a copy of the last version. Not thread-safe.
class Publisher {
 public:
  // `model` has the types that are published. Where an earlier publisher has rounded a tensor that
  // `keeps_type` here, the job's type holds.
  static absl::StatusOr<std::unique_ptr<Publisher>> Open(Group& group,
                                                         std::vector<ModelTensor> model,
                                                         const PublisherOptions& options = {});
  ~Publisher();

  // Returns the new version's number once the server has stored it. Floating-point values are
  // rounded to their published type, and all others must have it. If an earlier call failed, its
  // version may still appear.
  //
  // Refuses weights that would take followers back to where training began, or to the model of
  // another publisher than one that is still at work.
  absl::StatusOr<uint64_t> Publish(std::span<const experience::Array> values);

  // As it is published.
  const std::vector<ModelTensor>& model() const;

 private:
  class Impl;
  explicit Publisher(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

enum class WeightsSource : uint8_t {
  kEither,     // A publisher's versions if the job has a publisher, and else its training's.
  kPublisher,  // A version is what one Publish made.
  kTraining,   // A version is the number of finished rounds.
};

struct FollowerOptions {
  // Of these, it uses the server, the job, the timeout, the security and the two callbacks of a
  // wait.
  GroupOptions connection = {};
  std::string name = "model";
  WeightsSource source = WeightsSource::kEither;
  // Whether to refuse a model that has tensors which the versions lack.
  bool strict = true;
  int threads = 1;
  // If set, Download calls it to copy the model's tensor at `place` into `out`, in the type of
  // `out`. A model that already holds some version then needs only the changes since.
  // Swap calls it for the tensors that a training job has frozen, and needs it if there are any.
  std::function<absl::Status(size_t place, const experience::Array& out)> read_model = nullptr;
  // If set, Swap asks this instead for the CRC32C of such a tensor in that type, so that a caller
  // who knows it to be unchanged need not read it again.
  std::function<absl::StatusOr<uint32_t>(size_t place, experience::ElementType type)>
      checksum_model = nullptr;
};

struct WantedVersion {
  uint64_t number = 0;
  bool exact = false;  // Otherwise it is the newest, once that is at least `number`.
  std::optional<double> timeout_seconds = std::nullopt;  // By default, the connection's.
};

struct FollowedTensor {
  size_t place;  // In the follower's model.
  experience::Array values;
  bool changed;  // Since the last Swap that succeeded.
};

// It downloads into a copy of its own, so the model is touched only by Swap. Thread-safe: one
// thread may download while another swaps between its batches.
class Follower {
 public:
  // Does not wait for the server or the job.
  static absl::StatusOr<std::unique_ptr<Follower>> Open(std::vector<ModelTensor> model,
                                                        FollowerOptions options);
  ~Follower();

  // Brings the copy to the wanted version, and returns its number. After an error, the copy is some
  // whole version or none.
  absl::StatusOr<uint64_t> Download(const WantedVersion& wanted = {});
  // The same for the newest version, once its number is another than the copy's. After a rollback
  // it is lower.
  absl::StatusOr<uint64_t> DownloadNext();
  // The version of the copy.
  std::optional<uint64_t> downloaded() const;

  // Lends the copy to `write`, and returns its version. Refuses if there is none, or if the model's
  // frozen tensors are not the job's. `write` should mend any tensor that other code has changed.
  absl::StatusOr<uint64_t> Swap(
      absl::FunctionRef<absl::Status(std::span<const FollowedTensor>)> write);

  Stats stats() const;
  // Ends a Download in progress, and refuses later ones.
  void Close();

 private:
  class Impl;
  explicit Follower(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace gradwire
