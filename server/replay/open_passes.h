// The shuffled passes through a table that some learners have begun, and others not yet.
#pragma once

#include <cstdint>
#include <functional>

#include "gradwire/stored/v1/stored.pb.h"

namespace gradwire::server {

using OpenPasses = google::protobuf::RepeatedPtrField<stored::v1::Pass>;
// Whether another process now holds that one's rank.
using IsReplaced = std::function<bool(const v1::Process&)>;

// Completes an entry that begins a pass through a table with the ids from `first_id` to `next_id`:
// it joins the oldest pass that awaits its learner, or opens one.
void PreparePass(const OpenPasses& passes, uint64_t first_id, uint64_t next_id,
                 const IsReplaced& replaced, stored::v1::TableEntry& entry);
void BeginPass(const stored::v1::TableEntry& entry, OpenPasses& passes);

}  // namespace gradwire::server
