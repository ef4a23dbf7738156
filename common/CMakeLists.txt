# Mathematics and formats. It links neither gRPC nor LibTorch.
gradwire_library(gradwire_common
  codec/compressed_tensor.cc
  codec/decode.cc
  codec/encode.cc
  codec/golomb.cc
  compression/aggregation.cc
  compression/bit_counts.cc
  compression/downlink.cc
  compression/encoded_tensor.cc
  compression/error_feedback.cc
  compression/line_peaks.cc
  compression/link_state.cc
  compression/method.cc
  compression/methods/dgc.cc
  compression/methods/none.cc
  compression/methods/signsgd.cc
  compression/methods/stc.cc
  compression/options.cc
  compression/recipe.cc
  compression/selection.cc
  compression/update.cc
  compression/uplink.cc
  compression/weights.cc
  experience/advantages.cc
  experience/collate.cc
  experience/fields.cc
  experience/item_format.cc
  experience/selectors.cc
  experience/split.cc
  experience/value.cc
  io/archive.cc
  io/file.cc
  io/reuse.cc
  io/safetensors.cc
  io/sha256.cc
  sinkhorn/balance.cc
  sinkhorn/collective.cc
  sinkhorn/gates.cc
  sinkhorn/gradients.cc
  sinkhorn/matrix_kernels.cc
  sinkhorn/route.cc
  sinkhorn/shard.cc
  tensor/bit_kernels.cc
  tensor/kernels.cc
  tensor/layout.cc
  tensor/view.cc
  timesteps/timestep_sampler.cc
  topology/builders.cc
  topology/diffusion.cc
  topology/edge_list.cc
  topology/graph.cc
  topology/mixing.cc
  topology/regression.cc
  topology/spectrum.cc)
target_link_libraries(gradwire_common
  PUBLIC absl::check absl::cleanup absl::status absl::status_macros absl::statusor absl::strings
  PRIVATE absl::crc32c hwy::hwy hwy::hwy_contrib OpenSSL::Crypto
    $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# A fused multiply-add rounds differently, and every machine must compute the same bits. At -O2, GCC
# vectorises a loop of unknown length only with this cost model; -O3 takes far longer to compile.
target_compile_options(gradwire_common PRIVATE
  -ffp-contract=off $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic>)
# The scalar target is included for the tests to compare the others with. Those left out differ from
# a sibling only in instructions that we do not use.
set(unused_targets "HWY_SSSE3|HWY_AVX3_DL|HWY_AVX3_SPR|HWY_AVX10_2")
set_source_files_properties(tensor/bit_kernels.cc tensor/kernels.cc sinkhorn/matrix_kernels.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)
set_property(SOURCE tensor/bit_kernels.cc tensor/kernels.cc PROPERTY COMPILE_DEFINITIONS
  HWY_COMPILE_ALL_ATTAINABLE "HWY_DISABLED_TARGETS=(${unused_targets})")
set_property(SOURCE sinkhorn/matrix_kernels.cc PROPERTY COMPILE_DEFINITIONS
  "HWY_DISABLED_TARGETS=(${unused_targets}|HWY_SSE4|HWY_AVX3_ZEN4)")
