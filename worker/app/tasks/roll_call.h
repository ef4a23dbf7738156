// Brings the ranks of a task back in step when one of them has restarted. The newcomer cannot know
// in which call the others wait for it, so it waits at a meeting of its own, and they look there
// whenever they are held up.
#pragma once

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "gradwire/group.h"

namespace gradwire::app {

// For the thread that trains.
class RollCall {
 public:
  // Waits for all ranks, and then listens for the next roll call. `group` must last until
  // StopListening.
  absl::Status Answer(Group& group);
  void StopListening() { group_ = nullptr; }

  void NoteProgress();
  // Whether another roll call awaits this rank. It asks the server if there has been no progress
  // for a while.
  bool Heard();
  bool heard() const { return heard_; }

 private:
  Group* group_ = nullptr;
  absl::Time quiet_since_;
  bool heard_ = false;
};

}  // namespace gradwire::app
