# Benchmark programs stay off the PATH of `./run exec`, and only `./run bench` builds them.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

if(GRADWIRE_TORCH)
  find_package(benchmark CONFIG REQUIRED)
  gradwire_program(codec_bench codec_bench.cc)
  target_link_libraries(codec_bench PRIVATE benchmark::benchmark gradwire_common torch)
endif()

gradwire_program(load_bench load_bench.cc)
target_link_libraries(load_bench PRIVATE gradwire_client gradwire_rpc nlohmann_json::nlohmann_json)

gradwire_program(coding_bench coding_bench.cc)
target_link_libraries(coding_bench PRIVATE gradwire_common absl::time)
