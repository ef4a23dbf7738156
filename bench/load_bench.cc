// Loads a running server, for bench/scale.py, shards.py and large.py. Prints one JSON line a
// report.
//
//   load_bench scale ADDRESS WORKERS ROUNDS REPORT_EVERY
//   load_bench rounds ADDRESS WORKERS ELEMENTS ROUNDS DENSITY
//   load_bench large ADDRESS
#include <sys/resource.h>

#include <iostream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/log/check.h"
#include "common/formats/archive.h"
#include "common/round/weights.h"
#include "gradwire/exchange.h"
#include "gradwire/v1/exchange.pb.h"
#include "nlohmann/json.hpp"
#include "proto/convert.h"
#include "proto/policy.h"
#include "tests/support/tensors.h"
#include "worker/client/session/counted_stream.h"
#include "worker/client/session/session.h"

namespace gradwire {
namespace {

using RawStream = client::CountedStream<v1::RunRequest, v1::RunResponse>;

// A worker with its own connections and heartbeats that pushes ready-made payloads, so that the
// machine's time goes to the server and not to the workers' arithmetic.
struct LightWorker {
  std::shared_ptr<client::Session> session;
  std::unique_ptr<RawStream> stream;
};

LightWorker OpenLightWorker(const GroupOptions& options, const ExchangeSpec& spec) {
  LightWorker worker = {client::Session::Connect(options).value(), nullptr};
  client::Session& session = *worker.session;
  worker.stream = std::make_unique<RawStream>(session.endpoint(), session.lease(),
                                              "/gradwire.v1.ExchangeService/Run", session.meter(),
                                              TrafficKind::kRound);
  v1::RunRequest request;
  request.mutable_open()->set_job(options.job);
  request.mutable_open()->set_exchange("model");
  request.mutable_open()->set_protocol(kProtocol);
  request.mutable_open()->set_rank(session.join().rank());
  request.mutable_open()->set_incarnation(session.join().incarnation());
  *request.mutable_open()->mutable_spec() = ToProto(spec);
  Deadline deadline(absl::Seconds(60));
  CHECK_OK(worker.stream->Send({request}, deadline));
  CHECK_OK(worker.stream->Receive(0, deadline));
  return worker;
}

void SetWeights(Group& group, const ExchangeSpec& spec, Values& weights) {
  Slot slot = {MutableView(weights)};
  CHECK_OK(Exchange::Create(group, "model", spec).value()->Sync({&slot, 1}));
}

void Scale(const std::string& address, int world_size, uint64_t rounds, uint64_t report_every) {
  constexpr size_t kParameters = 1'000'000;
  const ExchangeSpec spec = {ExchangeKind::kWeights, LayoutOf({kParameters}),
                             RecipeFor(Stc(0.0025))};
  GroupOptions options = {.server = address, .job = "scale", .rank = 0, .world_size = world_size};
  Values values = Gaussian(kParameters, 0);
  SetWeights(*Group::Connect(options).value(), spec, values);
  // Every push names the first weights as its base, since the workers apply no result.
  const uint32_t base =
      Weights::FromModel(spec.layout, std::array{MutableView(values)}).value().BaseChecksum();
  // More payloads than workers, so that no two pushes of a round share their positions.
  std::vector<SharedBytes> payloads;
  std::mt19937_64 random(0);  // NOLINT(bugprone-random-generator-seed): runs are to be alike.
  for (int i = 0; i <= world_size; ++i) {
    std::ranges::rotate(values, values.begin() + static_cast<ptrdiff_t>(random() % kParameters));
    payloads.push_back(Share(PayloadOf(values, spec.recipe.uplink)));
  }
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  std::vector<LightWorker> workers;
  for (int rank = 0; rank < world_size; ++rank) {
    options.rank = rank;
    workers.push_back(OpenLightWorker(options, spec));
  }
  absl::Time start = SteadyNow();
  for (uint64_t round = 1; round <= rounds; ++round) {
    Deadline deadline(absl::Seconds(60));
    for (size_t rank = 0; rank < workers.size(); ++rank) {
      Whole<v1::RunRequest> push = {{}, payloads[(rank + round) % payloads.size()]};
      push.head.mutable_push()->set_round(round);
      push.head.mutable_push()->set_base_checksum(base);
      push.head.mutable_push()->set_digest(Crc32c(*push.payload));
      CHECK_OK(workers[rank].stream->Send(std::move(push), deadline));
    }
    for (const LightWorker& worker : workers) {
      CHECK(worker.stream->Receive(UINT32_MAX, deadline).value().head.result().counted());
    }
    if (round % report_every != 0) continue;
    const double seconds = SecondsSince(start) / static_cast<double>(report_every);
    std::cout << nlohmann::json{{"round", round}, {"seconds", seconds}} << "\n" << std::flush;
    start = SteadyNow();
  }
}

// Whole workers on threads, with one tensor. Reports rank 0's median round. A density of 0 is
// dense.
void Rounds(const std::string& address, int world_size, size_t elements, size_t rounds,
            double density) {
  const ExchangeSpec spec = {ExchangeKind::kWeights, LayoutOf({elements}),
                             RecipeFor(density > 0 ? Stc(density) : Dense())};
  const Values noise = Gaussian(elements + 1000, 0);
  const auto work = [&](int rank) {
    const auto group =
        Group::Connect({.server = address, .job = "rounds", .rank = rank, .world_size = world_size})
            .value();
    Values weights(noise.begin(), noise.end() - 1000);
    Slot slot = {MutableView(weights)};
    const auto exchange = Exchange::Create(*group, "model", spec).value();
    CHECK_OK(exchange->Sync({&slot, 1}));
    std::vector<double> seconds;
    for (size_t round = 0; round < rounds; ++round) {
      const size_t shift = (world_size * round + rank) % 1000;
      for (size_t i = 0; i < elements; ++i) weights[i] += noise[i + shift];
      const absl::Time start = SteadyNow();
      CHECK(exchange->Step({&slot, 1}).value().counted);
      seconds.push_back(SecondsSince(start));
    }
    std::ranges::sort(seconds);
    if (rank == 0) std::cout << nlohmann::json{{"seconds", seconds[rounds / 2]}} << "\n";
  };
  std::vector<std::jthread> workers(world_size);
  for (int rank = 0; rank < world_size; ++rank) workers[rank] = std::jthread(work, rank);
}

// One worker uploads a model of over 2 GiB and trains a round; another then downloads it.
void Large(const std::string& address) {
  constexpr size_t kParameters = 560'000'000;
  const ExchangeSpec spec = {ExchangeKind::kWeights, LayoutOf({kParameters}),
                             RecipeFor(Stc(0.001))};
  for (int rank = 0; rank < 2; ++rank) {
    const auto group = Group::Connect({.server = address,
                                       .job = "large",
                                       .rank = rank,
                                       .world_size = 2,
                                       .min_workers = 1,
                                       .straggler_seconds = 0})
                           .value();
    Values weights(kParameters);
    for (size_t i = 0; i < kParameters && rank == 0; ++i) weights[i] = static_cast<float>(i % 1009);
    Slot slot = {MutableView(weights)};
    const auto exchange = Exchange::Create(*group, "model", spec).value();
    const absl::Time start = SteadyNow();
    CHECK_OK(exchange->Sync({&slot, 1}));
    const double seconds = SecondsSince(start);
    if (rank == 0) {
      for (float& weight : weights) weight *= 0.5F;
      CHECK(exchange->Step({&slot, 1}).value().counted);
    }
    const Stats stats = group->stats();
    std::cout << nlohmann::json{{"bytes", stats.up.snapshot_bytes + stats.down.snapshot_bytes},
                                {"seconds", seconds},
                                {"round", exchange->round()},
                                {"sha256", exchange->WeightsSha256()}}
              << "\n"
              << std::flush;
  }
}

}  // namespace
}  // namespace gradwire

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 5 && words[0] == "scale") {
    gradwire::Scale(words[1], std::stoi(words[2]), std::stoull(words[3]), std::stoull(words[4]));
  } else if (words.size() == 6 && words[0] == "rounds") {
    gradwire::Rounds(words[1], std::stoi(words[2]), std::stoull(words[3]), std::stoull(words[4]),
                     std::stod(words[5]));
  } else if (words.size() == 2 && words[0] == "large") {
    gradwire::Large(words[1]);
  } else {
    std::cerr << "usage: see the head of bench/load_bench.cc\n";
    return 2;
  }
}
