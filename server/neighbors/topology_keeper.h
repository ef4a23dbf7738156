// A job's topology and its workers' addresses.
#pragma once

#include <memory>

#include "server/meetings/rendezvous.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

// Refuses ranks that disagree. Otherwise it stores the topology and gives out the addresses.
Rendezvous::Conclude ConcludeTopologies(Runtime& runtime, const std::shared_ptr<Job>& job);

absl::Status RecoverTopologies(Runtime& runtime);

}  // namespace gradwire::server
