// How a worker takes its place in the rounds: at its start, from a checkpoint, or with other first
// weights. It is a function of what the worker has and of what the server says, and does nothing.
#pragma once

#include <cstdint>
#include <string>

#include "gradwire/v1/exchange.pb.h"

namespace gradwire::client {

// Where a worker's version and weights come from.
enum class Provenance : uint8_t {
  kOwn,         // It has only its own weights.
  kOtherJob,    // It has the weights of another job, which are to be this one's first.
  kCheckpoint,  // It has an earlier process's state, which may be out of date.
  kServer,
};

struct Saved {
  Provenance provenance = Provenance::kOwn;
  bool holds_weights = true;
  uint32_t rank = 0;
  uint64_t version = 0;
  uint64_t pushed_round = 0;
  uint32_t checksum = 0;         // Of the weights of another job.
  bool ahead = false;            // Whether a round was running behind training.
  bool of_another_rank = false;  // Whose residual and steps are that rank's to share.
  bool rolled_back = false;      // Whether the job has been since.
  bool repeatable = false;       // Whether the same steps lead to the same pushes again.
};

struct Recovery {
  uint64_t version = 0;
  // A later process of this rank has pushed since, out of the same residual.
  bool overtaken = false;
  // Whether the saved pushes are still to be settled.
  bool keeps_pushes = true;
  // The job has begun from other weights, to which nothing that is unsent applies.
  bool superseded = false;
  // Whether the model's steps and the residual are this process's to share.
  bool own = true;
  // Training goes on exactly as it would have, had it not stopped; and with its round running.
  bool resumes = false;
  bool runs_ahead = false;
  // The rounds up to this one have had their pushes already, and the worker makes them again.
  uint64_t repeats_until = 0;
  std::string notice = "";  // For the user.
};

Recovery Recover(const Saved& saved, const v1::Opened& opened);

}  // namespace gradwire::client
