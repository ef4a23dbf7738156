# The client: connections, retries and error feedback, without LibTorch.
gradwire_library(gradwire_client
  client/driver.cc
  client/endpoint.cc
  client/exchange.cc
  client/group.cc
  client/jobs_client.cc
  client/options.cc
  client/participant.cc
  client/participant_state.cc
  client/replica.cc
  client/session.cc)
target_link_libraries(gradwire_client PUBLIC gradwire_common PRIVATE gradwire_proto)

gradwire_program(gradwire-jobs app/jobs_main.cc)
gradwire_unoptimised(gradwire-jobs)
target_link_libraries(gradwire-jobs PRIVATE gradwire_client gradwire_program gradwire_proto)

# The files that gradwire-worker reads.
gradwire_library(gradwire_app_files
  app/data/array.cc
  app/data/dataset.cc
  app/data/idx.cc
  app/data/npy.cc
  app/data/shard.cc
  app/train/checkpoint.cc)
target_link_libraries(gradwire_app_files
  PUBLIC gradwire_common PRIVATE absl::str_format gradwire_schema ZLIB::ZLIB)

if(GRADWIRE_TORCH)
  find_package(indicators CONFIG REQUIRED)

  gradwire_library(gradwire_torch torch/gradwire.cc)
  target_link_libraries(gradwire_torch PUBLIC gradwire_client torch)

  gradwire_program(gradwire-worker
    app/train/models.cc
    app/train/train.cc
    app/train/flags.cc
    app/train/progress.cc
    app/train/summary.cc
    app/worker_main.cc)
  # LibTorch's headers are compiled once, apart from the rest.
  set_target_properties(gradwire-worker PROPERTIES UNITY_BUILD_MODE GROUP)
  set_source_files_properties(app/train/models.cc app/train/train.cc PROPERTIES UNITY_GROUP torch)
  set_source_files_properties(app/train/flags.cc app/train/progress.cc app/train/summary.cc
    app/worker_main.cc PROPERTIES UNITY_GROUP plain)
  target_link_libraries(gradwire-worker PRIVATE
    gradwire_app_files gradwire_program gradwire_proto gradwire_torch indicators::indicators
    nlohmann_json::nlohmann_json)
endif()

if(GRADWIRE_PYTHON)
  add_subdirectory(python)
endif()
