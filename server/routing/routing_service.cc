#include "server/routing/routing_service.h"

#include <atomic>
#include <utility>

#include "common/sinkhorn/route.h"
#include "gradwire/tensor.h"
#include "server/routing/routing_metrics.h"
#include "server/runtime/server_stream.h"

namespace gradwire::server {
namespace {

// The first answer must hold these within a message.
constexpr size_t kMaxSolvedProblems = 32'768;

// Gives up between two sweeps once the call is over.
class Abandonable : public sinkhorn::Alone {
 public:
  explicit Abandonable(const std::atomic<bool>& abandoned) : abandoned_(abandoned) {}

  absl::StatusOr<sinkhorn::Share> Combine(const sinkhorn::Share& mine) override {
    if (abandoned_) return absl::CancelledError();
    return Alone::Combine(mine);
  }

 private:
  const std::atomic<bool>& abandoned_;
};

struct Solution {
  Balanced balanced;
  std::vector<double> log_plan;
  std::vector<int64_t> experts;
  std::vector<double> gates;

  // The answer that starts at entry `begin` of the arrays, or nothing beyond their end.
  std::optional<v1::SolveResponse> Piece(size_t begin, size_t entries) const {
    if (begin > 0 && begin >= std::max(log_plan.size(), experts.size())) return std::nullopt;
    v1::SolveResponse piece;
    const auto copy = [&](const auto& from, auto& to) {
      for (size_t i = begin; i < std::min(from.size(), begin + entries); ++i) {
        to.Add(static_cast<std::remove_cvref_t<decltype(to)>::value_type>(from[i]));
      }
    };
    copy(log_plan, *piece.mutable_log_plan());
    copy(experts, *piece.mutable_experts());
    copy(gates, *piece.mutable_gates());
    if (begin > 0) return piece;
    piece.mutable_scalings()->Assign(balanced.scalings.begin(), balanced.scalings.end());
    piece.set_load_imbalance(balanced.load_imbalance);
    for (const Convergence& problem : balanced.problems) {
      v1::Convergence& out = *piece.add_problems();
      out.set_error(problem.error);
      out.set_sweeps(problem.sweeps);
      out.set_converged(problem.converged);
    }
    return piece;
  }
};

class SolveStream : public ServerStream<v1::SolveRequest, v1::SolveResponse> {
 public:
  using ServerStream::ServerStream;

 private:
  void OnRequest(v1::SolveRequest request) override {
    if (const absl::Status status = Receive(request); !status.ok()) Refuse(status);
  }

  absl::Status OnLastRequest() override {
    if (solving_) return absl::OkStatus();
    return Invalid("the call ended after ", values_.size(), " of its ", size_, " logits");
  }

  void OnClosed() override { abandoned_ = true; }

  MetricSet& metrics() { return job_ ? job_->metrics() : runtime().metrics.without_job(); }

  absl::Status Start(const v1::SolveRequest& request) {
    const TensorSpec spec = {"logits", {request.shape().begin(), request.shape().end()}};
    ABSL_RETURN_IF_ERROR(InContext(spec.name, ValidateShape(spec.shape)));
    size_ = spec.size();
    ABSL_ASSIGN_OR_RETURN(logits_,
                          sinkhorn::Logits::Create({nullptr, size_, DType::kFloat64}, spec.shape));
    if (size_ > runtime().limits.max_logits) {
      return OverLimit(size_, " logits are over the server's --max-logits of ",
                       runtime().limits.max_logits);
    }
    if (logits_.problems > kMaxSolvedProblems) {
      return OverLimit("a call takes up to ", kMaxSolvedProblems, " problems");
    }
    routes_ = request.has_k();
    if (routes_) options_.k = request.k();
    if (request.has_capacity_factor()) options_.capacity_factor = request.capacity_factor();
    if (request.has_tolerance()) options_.balance.tolerance = request.tolerance();
    if (request.has_max_sweeps()) options_.balance.max_sweeps = request.max_sweeps();
    options_.balance.start.assign(request.start().begin(), request.start().end());
    ABSL_RETURN_IF_ERROR(sinkhorn::CheckRouteOptions(options_, logits_.experts));
    if (!request.job().empty()) {
      ABSL_ASSIGN_OR_RETURN(job_, runtime().jobs.Find(request.job()));
    }
    // The logits, two working copies and the plan; or what routing keeps for each slot.
    const size_t slots = size_ / logits_.experts * static_cast<size_t>(options_.k);
    ABSL_ASSIGN_OR_RETURN(memory_, runtime().memory.Reserve(32 * size_ + 64 * slots));
    values_.reserve(size_);
    return absl::OkStatus();
  }

  absl::Status Receive(const v1::SolveRequest& request) {
    if (solving_) return Invalid("there are more logits than the shape has");
    if (!memory_) ABSL_RETURN_IF_ERROR(Start(request));
    metrics().CountWire(Direction::kUp, TrafficKind::kRouting, request.ByteSizeLong());
    if (static_cast<size_t>(request.logits_size()) > size_ - values_.size()) {
      return Invalid("there are more logits than the shape has");
    }
    values_.insert(values_.end(), request.logits().begin(), request.logits().end());
    solving_ = values_.size() == size_;
    if (solving_) {
      runtime().solver_executor.Post([self = Shared<SolveStream>()] { self->SolveAndAnswer(); });
    } else {
      ReadNext();
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Solution> SolveMatrix() {
    logits_.values = View(values_);
    Abandonable alone(abandoned_);
    Solution solution;
    if (!routes_) {
      solution.log_plan.resize(size_);
      ABSL_ASSIGN_OR_RETURN(solution.balanced, sinkhorn::Balance(logits_, options_.balance, alone,
                                                                 MutableView(solution.log_plan)));
      return solution;
    }
    const auto k = static_cast<size_t>(options_.k);
    solution.experts.resize(size_ / logits_.experts * k);
    solution.gates.resize(solution.experts.size());
    ABSL_ASSIGN_OR_RETURN(solution.balanced,
                          sinkhorn::Route(logits_, options_, alone, solution.experts));
    sinkhorn::Gates(logits_, solution.experts, k, MutableView(solution.gates));
    metrics().MeasureGauge(v1::MEASURE_LOAD_IMBALANCE).Set(solution.balanced.load_imbalance);
    return solution;
  }

  void SolveAndAnswer() {
    constexpr size_t kEntriesInAnswer = 65'536;
    if (abandoned_) return;
    absl::StatusOr<Solution> solution = SolveMatrix();
    if (!solution.ok()) return Refuse(solution.status());
    RoutingMetrics routing(metrics());
    for (const Convergence& problem : solution->balanced.problems) {
      routing.CountSweeps(problem.sweeps);
      routing.CountProblem(problem.error, problem.converged);
    }
    Write([this, solution = *std::move(solution), next = size_t{0}]() mutable {
      auto piece = solution.Piece(std::exchange(next, next + kEntriesInAnswer), kEntriesInAnswer);
      if (piece)
        metrics().CountWire(Direction::kDown, TrafficKind::kRouting, piece->ByteSizeLong());
      return piece;
    });
    ReadNext();
  }

  std::shared_ptr<Job> job_;
  MemoryBudget::Reservation memory_;
  sinkhorn::Logits logits_;
  RouteOptions options_;
  bool routes_ = false;
  size_t size_ = 0;
  std::vector<double> values_;
  bool solving_ = false;
  std::atomic<bool> abandoned_ = false;
};

}  // namespace

grpc::ServerBidiReactor<v1::SolveRequest, v1::SolveResponse>* RoutingService::Solve(
    grpc::CallbackServerContext* context) {
  return std::make_shared<SolveStream>(runtime_)->Begin(*context);
}

}  // namespace gradwire::server
