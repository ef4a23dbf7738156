// What our own layers need of a Group, and users do not.
#pragma once

#include <memory>

#include "common/sinkhorn/collective.h"
#include "gradwire/group.h"

namespace gradwire::client {

struct GroupAccess {
  static const std::shared_ptr<Session>& session(Group& group) { return group.session_; }
  static Neighborhood& neighborhood(Group& group);
  // The ranks that share a routing problem: `group`'s, or this one alone if that is null.
  static sinkhorn::Collective& routing(Group* group);
  static void ReportLoadImbalance(Group* group, double imbalance);
};

}  // namespace gradwire::client
