# The server. It never links LibTorch or anything of worker/.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)

gradwire_library(gradwire_server_core
  exchange/coordinator.cc
  exchange/exchange_host.cc
  exchange/ledger.cc
  metrics/metrics.cc
  runtime/executor.cc
  runtime/job.cc
  runtime/job_table.cc
  runtime/listen.cc
  runtime/membership.cc
  runtime/quorum.cc
  storage/database.cc
  storage/store.cc
  web/pages.cc
  exchange/exchange_service.cc
  jobs/job_service.cc
  runtime/token_check.cc
  server.cc
  web/http_server.cc)
set_source_files_properties(web/http_server.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# The files that include gRPC are listed last, so that they compile as one unit.
set_target_properties(gradwire_server_core PROPERTIES UNITY_BUILD_BATCH_SIZE 13)
target_include_directories(gradwire_server_core SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
target_link_libraries(gradwire_server_core
  PUBLIC gradwire_proto absl::log prometheus-cpp::core
  PRIVATE gRPC::grpc++_reflection OpenSSL::Crypto SQLite3::SQLite3)

gradwire_program(gradwire-server main.cc)
gradwire_unoptimised(gradwire-server)
target_link_libraries(gradwire-server PRIVATE gradwire_program gradwire_server_core)
