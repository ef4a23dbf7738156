#include "worker/client/group.h"

#include <array>
#include <utility>

#include "proto/policy.h"
#include "worker/client/driver.h"

namespace gradwire {
namespace {

absl::Status ReduceOnce(client::Driver& driver, MutableTensorView values, const Layout& layout) {
  client::Participant& participant = driver.participant();
  ABSL_RETURN_IF_ERROR(driver.Run());
  const absl::Status pushed =
      driver.Timed([&] { return participant.Push(std::array{Slot{values}}, {}, layout); });
  if (!pushed.ok()) {
    // The other ranks are waiting, and should hear why.
    ABSL_RETURN_IF_ERROR(participant.Skip(std::string(pushed.message()), layout));
  }
  const absl::Status finished = driver.Run();
  ABSL_RETURN_IF_ERROR(pushed);
  ABSL_RETURN_IF_ERROR(finished);
  if (const auto& reason = participant.outcome().skip_reason) {
    return Refused("the all-reduce was called off: ", *reason);
  }
  Expand(participant.TakeAggregate()[0], values);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Group>> Group::Connect(const GroupOptions& options) {
  ABSL_ASSIGN_OR_RETURN(auto session, client::Session::Connect(options));
  return std::unique_ptr<Group>(new Group(std::move(session)));
}

Group::Group(std::shared_ptr<client::Session> session)
    : session_(std::move(session)),
      all_reduce_(std::make_unique<client::Driver>(session_, "all_reduce",
                                                   ExchangeSpec{ExchangeKind::kReduce})) {}

Group::~Group() { Close(); }

void Group::Close() { session_->Close(); }

int Group::rank() const { return static_cast<int>(session_->join().rank()); }

int Group::world_size() const { return static_cast<int>(session_->join().policy().world_size()); }

bool Group::awaits_all() const {
  return Quorum(session_->join().policy()) == session_->join().policy().world_size();
}

absl::Status Group::status() const { return session_->Check(); }

Stats Group::stats() const { return session_->forked() ? Stats() : session_->meter().Read(); }

absl::Status Group::AllReduce(MutableTensorView values, std::span<const int64_t> shape) {
  ABSL_RETURN_IF_ERROR(session_->Check());
  if (values.dtype == DType::kInt64) return Invalid("all-reduce takes floating-point values");
  const Layout layout = {{"values", {shape.begin(), shape.end()}, values.dtype}};
  absl::Status status = ReduceOnce(*all_reduce_, values, layout);
  if (all_reduce_->participant().pushing()) all_reduce_->participant().Abandon();
  return status;
}

}  // namespace gradwire
