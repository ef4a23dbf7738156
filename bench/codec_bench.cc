// One step of error feedback on a large tensor, beside one in-place add and the same step in
// LibTorch. bench/codec.py turns the times into ratios.
#include <array>
#include <cstdint>
#include <vector>

#include "ATen/ATen.h"
#include "ATen/Parallel.h"
#include "benchmark/benchmark.h"
#include "common/codec/payload.h"
#include "common/compression/error_feedback.h"

namespace gradwire {
namespace {

constexpr int64_t kSize = 25'000'000;

// Updates take turns, as successive gradients differ. All contestants use the same memory for them,
// and plain vectors for their residuals.
const at::Tensor& NextUpdate() {
  static const std::array<at::Tensor, 3> kUpdates = {at::randn(kSize), at::randn(kSize),
                                                     at::randn(kSize)};
  static size_t turn = 0;
  return kUpdates[turn++ % kUpdates.size()];
}

double DensityOf(const benchmark::State& state) { return 1 / static_cast<double>(state.range(0)); }

// The first steps touch fresh pages and start from an empty residual, so they are not timed.
template <typename Step>
void Measure(benchmark::State& state, int warm_steps, Step step) {
  for (int i = 0; i < warm_steps; ++i) step();
  while (state.KeepRunning()) step();
}

void InPlaceAdd(benchmark::State& state) {
  std::vector<float> memory(kSize);
  const at::Tensor sum = at::from_blob(memory.data(), kSize);
  Measure(state, 3, [&] { sum.add_(NextUpdate()); });
}

// The check for non-finite values, the residual add, exact selection, the residual update and the
// encoding.
void Gradwire(benchmark::State& state, Method method) {
  const double density = DensityOf(state);
  ErrorFeedback feedback({.method = method, .density = density}, kSize);
  uint64_t seed = 0;
  Measure(state, 3, [&] {
    const Update update = {TensorView{NextUpdate().data_ptr(), kSize}};
    const CompressedTensor sent = feedback.Compress(update, {density, ++seed}).value();
    state.counters["bytes"] = static_cast<double>(EncodePayload({&sent, 1}).size());
  });
}

// The usual research code, which neither checks nor encodes.
void Torch(benchmark::State& state, Method method) {
  const auto k = static_cast<int64_t>(EntriesToKeep(kSize, DensityOf(state)));
  std::vector<float> memory(kSize);
  const at::Tensor residual = at::from_blob(memory.data(), kSize);
  Measure(state, 1, [&] {
    residual.add_(NextUpdate());
    const at::Tensor magnitudes = residual.abs();
    const at::Tensor largest = std::get<0>(at::topk(magnitudes, k, 0, true, /*sorted=*/false));
    const at::Tensor values = method == Method::kStc ? residual.sign() * largest.mean() : residual;
    residual.sub_(at::where(magnitudes >= largest.min(), values, 0));
  });
}

BENCHMARK(InPlaceAdd)->Iterations(15);
BENCHMARK_CAPTURE(Gradwire, stc, Method::kStc)->Arg(100)->Arg(1000)->Iterations(15);
BENCHMARK_CAPTURE(Gradwire, dgc, Method::kDgc)->Arg(100)->Arg(1000)->Iterations(15);
BENCHMARK_CAPTURE(Torch, stc, Method::kStc)->Arg(100)->Arg(1000)->Iterations(1);
BENCHMARK_CAPTURE(Torch, dgc, Method::kDgc)->Arg(100)->Arg(1000)->Iterations(1);

}  // namespace
}  // namespace gradwire

int main(int argc, char** argv) {
  at::set_num_threads(1);
  at::manual_seed(0);
  const gradwire::BufferPool pool;  // As a group has.
  const gradwire::BufferPool::Scope buffers(pool);
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
