#include "server/metrics/metrics.h"

#include <map>
#include <utility>
#include <vector>

#include "prometheus/text_serializer.h"

namespace gradwire::server {
namespace {

constexpr std::array<std::pair<absl::StatusCode, const char*>, 9> kCauses = {{
    {absl::StatusCode::kInvalidArgument, "bad_request"},
    {absl::StatusCode::kDataLoss, "bad_payload"},
    {absl::StatusCode::kFailedPrecondition, "mismatch"},
    {absl::StatusCode::kResourceExhausted, "limit"},
    {absl::StatusCode::kNotFound, "unknown_job"},
    {absl::StatusCode::kAlreadyExists, "rank_taken"},
    {absl::StatusCode::kAborted, "dismissed"},
    {absl::StatusCode::kUnauthenticated, "unauthenticated"},
    {absl::StatusCode::kInternal, "storage"},
}};

prometheus::Gauge* AddGauge(prometheus::Registry& registry, const char* name, const char* help,
                            const prometheus::Labels& labels) {
  return &prometheus::BuildGauge().Name(name).Help(help).Register(registry).Add(labels);
}

}  // namespace

JobMetrics::JobMetrics(std::string job) : job_(std::move(job)) {
  constexpr std::array kDirections = {"up", "down"};
  constexpr std::array kKinds = {"round", "snapshot", "control"};
  constexpr std::array kStages = {"decode", "aggregate", "encode"};
  auto& wire = CounterFamily("gradwire_wire_bits_total",
                             "Serialized messages between workers and server, retries included.");
  auto& payload =
      CounterFamily("gradwire_payload_bits_total", "The encoded tensors within round messages.");
  auto& dense = CounterFamily("gradwire_dense_bits_total", "The same rounds sent as float32.");
  auto& nominal = CounterFamily("gradwire_nominal_bits_total",
                                "The same rounds as the literature counts them.");
  auto& entropy = CounterFamily("gradwire_entropy_bits_total",
                                "The entropy of the positions sent, plus their signs or values.");
  for (size_t d = 0; d < kDirections.size(); ++d) {
    const prometheus::Labels labels = {{"direction", kDirections[d]}};
    directions_[d] = {
        {}, &payload.Add(labels), &dense.Add(labels), &nominal.Add(labels), &entropy.Add(labels)};
    for (size_t k = 0; k < kKinds.size(); ++k) {
      directions_[d].wire_bits[k] = &wire.Add({{"direction", kDirections[d]}, {"kind", kKinds[k]}});
    }
  }
  catch_up_bits_ = &CounterFamily("gradwire_catch_up_bits_total",
                                  "The part of the wire bits that brought workers up to date.")
                        .Add({});
  rounds_ = &CounterFamily("gradwire_rounds_total", "Finished rounds.").Add({});
  round_closes_ = &CounterFamily("gradwire_round_closes_total", "Rounds, by why they closed.");
  late_pushes_ =
      &CounterFamily("gradwire_late_pushes_total", "Pushes that missed their round.").Add({});
  round_seconds_ = &AddHistogram("gradwire_round_duration_seconds",
                                 "From a round's first push to its result.", {});
  for (size_t s = 0; s < kStages.size(); ++s) {
    codec_seconds_[s] = &AddHistogram("gradwire_codec_duration_seconds",
                                      "Decoding a push, or aggregating or encoding a round.",
                                      {{"stage", kStages[s]}});
  }
  store_seconds_ = &AddHistogram("gradwire_store_duration_seconds", "Making a round durable.", {});
  live_workers_ = AddGauge(registry_, "gradwire_live_workers", "Workers with a valid lease.",
                           {{"training_job", job_}});
}

prometheus::Family<prometheus::Counter>& JobMetrics::CounterFamily(const char* name,
                                                                   const char* help) {
  return prometheus::BuildCounter()
      .Name(name)
      .Help(help)
      .Labels({{"training_job", job_}})
      .Register(registry_);
}

prometheus::Histogram& JobMetrics::AddHistogram(const char* name, const char* help,
                                                const prometheus::Labels& labels) {
  prometheus::Histogram::BucketBoundaries seconds = {0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1,
                                                     0.3,    1,      3,     10,    30,   100};
  return prometheus::BuildHistogram()
      .Name(name)
      .Help(help)
      .Labels({{"training_job", job_}})
      .Register(registry_)
      .Add(labels, std::move(seconds));
}

void JobMetrics::CountWire(Direction direction, TrafficKind kind, size_t bytes) {
  directions_[static_cast<size_t>(direction)].wire_bits[static_cast<size_t>(kind)]->Increment(
      8 * static_cast<double>(bytes));
}

void JobMetrics::CountPayload(Direction direction, const BitCounts& counts) {
  const Counters& counters = directions_[static_cast<size_t>(direction)];
  counters.payload_bits->Increment(static_cast<double>(counts.payload_bits));
  counters.dense_bits->Increment(static_cast<double>(counts.dense_bits));
  counters.nominal_bits->Increment(static_cast<double>(counts.nominal_bits));
  counters.entropy_bits->Increment(counts.entropy_bits);
}

void JobMetrics::CountRound(std::string_view reason, double seconds) {
  rounds_->Increment();
  round_closes_->Add({{"reason", std::string(reason)}}).Increment();
  round_seconds_->Observe(seconds);
}

void JobMetrics::ObserveCodec(CodecStage stage, double seconds) {
  codec_seconds_[static_cast<size_t>(stage)]->Observe(seconds);
}

ServerMetrics::ServerMetrics()
    : errors_(&prometheus::BuildCounter()
                   .Name("gradwire_errors_total")
                   .Help("Refused requests and failures, by cause.")
                   .Register(registry_)),
      jobs_(AddGauge(registry_, "gradwire_jobs", "Jobs on this server.", {})),
      buffered_bytes_(AddGauge(registry_, "gradwire_buffered_bytes",
                               "Memory set aside for exchanges and the pushes in hand.", {})) {
  for (const auto& [code, cause] : kCauses) errors_->Add({{"cause", cause}});
}

void ServerMetrics::CountError(const absl::Status& status) {
  for (const auto& [code, cause] : kCauses) {
    if (code == status.code()) errors_->Add({{"cause", cause}}).Increment();
  }
}

void ServerMetrics::SetUsage(size_t jobs, uint64_t buffered_bytes) {
  jobs_->Set(static_cast<double>(jobs));
  buffered_bytes_->Set(static_cast<double>(buffered_bytes));
}

std::string ServerMetrics::Render(std::span<const JobMetrics* const> jobs) const {
  std::vector<prometheus::MetricFamily> families = registry_.Collect();
  // The text format allows each name once.
  std::map<std::string, size_t> places;
  for (const JobMetrics* job : jobs) {
    for (prometheus::MetricFamily& family : job->registry().Collect()) {
      const auto [place, is_new] = places.try_emplace(family.name, families.size());
      if (is_new) {
        families.push_back(std::move(family));
      } else {
        auto& series = families[place->second].metric;
        series.insert(series.end(), family.metric.begin(), family.metric.end());
      }
    }
  }
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace gradwire::server
