# The client: connections, retries and error feedback, without LibTorch.
gradwire_sources(client client)
gradwire_library(gradwire_client ${client})
target_link_libraries(gradwire_client PUBLIC gradwire_common PRIVATE gradwire_rpc)

# The files that gradwire-worker reads.
gradwire_library(gradwire_app_files
  app/data/array.cc
  app/data/dataset.cc
  app/data/idx.cc
  app/data/npy.cc
  app/data/data_part.cc
  app/data/portion.cc
  app/data/split.cc
  app/data/standardisation.cc
  app/data/text.cc
  app/train/checkpoint.cc)
target_link_libraries(gradwire_app_files
  PUBLIC gradwire_common PRIVATE absl::str_format gradwire_schema ZLIB::ZLIB)

if(GRADWIRE_TORCH)
  find_package(indicators CONFIG REQUIRED)

  gradwire_sources(torch_layer torch)
  gradwire_library(gradwire_torch ${torch_layer})
  target_link_libraries(gradwire_torch PUBLIC gradwire_client torch)

  # LibTorch's headers are compiled once, apart from the rest.
  set(with_torch
    app/tasks/denoise.cc
    app/tasks/experts.cc
    app/tasks/gossip.cc
    app/tasks/rlhf.cc
    app/train/classifier_learner.cc
    app/train/language_learner.cc
    app/train/models.cc
    app/train/train.cc
    app/train/training_run.cc)
  set(plain
    app/run/divergence.cc
    app/run/entry.cc
    app/tasks/regress.cc
    app/tasks/roll_call.cc
    app/tasks/task_flags.cc
    app/tasks/task_run.cc
    app/tasks/task_support.cc
    app/train/flags.cc
    app/train/progress.cc
    app/train/summary.cc
    app/worker_main.cc)
  gradwire_program(gradwire-worker ${with_torch} ${plain})
  set_target_properties(gradwire-worker PROPERTIES UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${with_torch} PROPERTIES UNITY_GROUP torch)
  set_source_files_properties(${plain} PROPERTIES UNITY_GROUP plain)
  target_link_libraries(gradwire-worker PRIVATE
    gradwire_app_files gradwire_program gradwire_rpc gradwire_torch indicators::indicators
    nlohmann_json::nlohmann_json)
endif()

if(GRADWIRE_PYTHON)
  add_subdirectory(python)
endif()
