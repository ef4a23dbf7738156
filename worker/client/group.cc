#include "gradwire/group.h"

#include <exception>
#include <tuple>
#include <utility>

#include "common/timesteps/held_rank.h"
#include "proto/policy.h"
#include "worker/client/exchange/all_reducer.h"
#include "worker/client/neighbors/neighborhood.h"
#include "worker/client/routing/group_routing.h"
#include "worker/client/session/group_access.h"

namespace gradwire {

absl::StatusOr<std::unique_ptr<Group>> Group::Connect(const GroupOptions& options) {
  ABSL_ASSIGN_OR_RETURN(auto session, client::Session::Connect(options));
  return std::unique_ptr<Group>(new Group(std::move(session)));
}

struct Group::Parts {
  explicit Parts(const std::shared_ptr<client::Session>& session)
      : all_reduce(session),
        routing(*session),
        neighborhood(*session),
        held_rank({static_cast<int>(session->join().rank()),
                   static_cast<int>(session->join().policy().world_size())},
                  [session] { return session->forked() || session->Check().ok(); }) {}

  client::AllReducer all_reduce;
  client::GroupRouting routing;
  client::Neighborhood neighborhood;
  HeldRank held_rank;
};

Group::Group(std::shared_ptr<client::Session> session)
    : session_(std::move(session)), parts_(std::make_unique<Parts>(session_)) {}

Group::~Group() {
  std::uncaught_exceptions() > 0 ? CloseAfterFailure() : Close();
  if (session_->forked()) std::ignore = parts_.release();
}

void Group::Close() {
  if (session_->forked()) return;
  parts_->neighborhood.Flush();
  session_->Close();
  parts_->neighborhood.Shut();
}

void Group::CloseAfterFailure() {
  if (session_->forked()) return;
  parts_->neighborhood.Flush();
  session_->Close(/*failed=*/true);
  parts_->neighborhood.Shut();
}

int Group::rank() const { return static_cast<int>(session_->join().rank()); }

int Group::world_size() const { return static_cast<int>(session_->join().policy().world_size()); }

bool Group::awaits_all() const {
  return Quorum(session_->join().policy()) == session_->join().policy().world_size();
}

bool Group::samples_ranks() const { return session_->join().policy().participation() != 1; }

absl::Status Group::status() const { return session_->Check(); }

Stats Group::stats() const { return session_->forked() ? Stats() : session_->meter().Read(); }

absl::Status Group::AllReduce(MutableTensorView values, std::span<const int64_t> shape) {
  ABSL_RETURN_IF_ERROR(session_->Check());
  if (!IsFloat(values.dtype)) return Invalid("all-reduce takes floating-point values");
  return parts_->all_reduce.Reduce(values,
                                   {{"values", {shape.begin(), shape.end()}, values.dtype}});
}

absl::Status Group::SetBusy(double seconds) { return session_->SetBusy(seconds); }

void Group::Report(Measure measure, double value) {
  if (!session_->forked()) session_->meter().Measure(static_cast<v1::Measure>(measure), value);
}

absl::Status Group::SetTopology(const topology::Graph& graph, bool weighted) {
  return parts_->neighborhood.SetTopology(graph, weighted);
}

absl::StatusOr<topology::Mixing> Group::UsualMixing() const {
  return parts_->neighborhood.UsualMixing();
}

absl::Status Group::NeighborAllReduce(MutableTensorView values, std::span<const int64_t> shape,
                                      const std::optional<topology::Mixing>& mixing) {
  if (mixing) return parts_->neighborhood.Average(values, shape, *mixing);
  ABSL_ASSIGN_OR_RETURN(const topology::Mixing usual, UsualMixing());
  return parts_->neighborhood.Average(values, shape, usual);
}

absl::StatusOr<std::vector<double>> Group::Diffuse(const topology::DiffusionOptions& options,
                                                   const topology::GradientFunction& gradient,
                                                   MutableTensorView weights) {
  return parts_->neighborhood.Diffuse(options, gradient, weights);
}

namespace client {

Neighborhood& GroupAccess::neighborhood(Group& group) { return group.parts_->neighborhood; }

sinkhorn::Collective& GroupAccess::routing(Group* group) {
  static sinkhorn::Alone alone;
  if (group == nullptr) return alone;
  return group->parts_->routing;
}

void GroupAccess::ReportLoadImbalance(Group* group, double imbalance) {
  if (group != nullptr) group->session_->meter().Measure(v1::MEASURE_LOAD_IMBALANCE, imbalance);
}

}  // namespace client

}  // namespace gradwire
