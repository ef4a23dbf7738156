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
  io/archive.cc
  io/file.cc
  io/safetensors.cc
  io/sha256.cc
  tensor/kernels.cc
  tensor/layout.cc
  tensor/view.cc)
target_link_libraries(gradwire_common
  PUBLIC absl::check absl::cleanup absl::status absl::status_macros absl::statusor absl::strings
  PRIVATE absl::crc32c hwy::hwy hwy::hwy_contrib OpenSSL::Crypto
    $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# A fused multiply-add rounds differently, and every machine must compute the same bits.
target_compile_options(gradwire_common PRIVATE -ffp-contract=off $<$<CONFIG:Release>:-O3>)
# Includes the scalar target, which the tests compare the others with.
set_source_files_properties(tensor/kernels.cc PROPERTIES
  COMPILE_DEFINITIONS HWY_COMPILE_ALL_ATTAINABLE
  SKIP_UNITY_BUILD_INCLUSION ON)
