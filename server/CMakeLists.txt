# The server. It never links LibTorch or anything of worker/.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)

# State machines, which are compiled as one unit, and the gRPC adapters, as another.
set(machines
  exchange/coordinator.cc
  exchange/ledger.cc
  metrics/metric_set.cc
  metrics/metrics.cc
  metrics/worker_reports.cc
  replay/table.cc
  replay/table_log.cc
  replay/table_state.cc
  routing/group_sweeps.cc
  runtime/executor.cc
  runtime/job.cc
  runtime/job_table.cc
  runtime/membership.cc
  runtime/quorum.cc
  runtime/rendezvous.cc
  storage/database.cc
  storage/store.cc
  storage/table_store.cc
  web/plot.cc
  web/status_page.cc)
set(adapters
  exchange/exchange_host.cc
  exchange/exchange_service.cc
  jobs/job_service.cc
  meetings/meeting_service.cc
  neighbors/relay_service.cc
  neighbors/topology_keeper.cc
  replay/answer_chunks.cc
  replay/replay_service.cc
  replay/table_host.cc
  routing/routing_service.cc
  server.cc
  web/pages.cc)
gradwire_library(gradwire_server_core ${machines} ${adapters} web/http_server.cc)
set_target_properties(gradwire_server_core PROPERTIES UNITY_BUILD_MODE GROUP)
set_source_files_properties(${machines} PROPERTIES UNITY_GROUP machines)
set_source_files_properties(${adapters} PROPERTIES UNITY_GROUP adapters)
# It handles a request every few seconds, and its library is slow to optimise.
set_source_files_properties(web/http_server.cc PROPERTIES COMPILE_OPTIONS -O0)
target_include_directories(gradwire_server_core SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
target_link_libraries(gradwire_server_core
  PUBLIC gradwire_proto absl::log prometheus-cpp::core
  PRIVATE gRPC::grpc++_reflection OpenSSL::Crypto SQLite3::SQLite3)

gradwire_program(gradwire-server main.cc)
gradwire_unoptimised(gradwire-server)
target_link_libraries(gradwire-server PRIVATE gradwire_program gradwire_server_core)
