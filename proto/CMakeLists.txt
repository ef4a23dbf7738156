set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
set(services gradwire/v1/exchange gradwire/v1/jobs)
set(schemas ${services} gradwire/v1/spec gradwire/stored/v1/stored grpc/health/v1/health)
list(TRANSFORM schemas APPEND .proto OUTPUT_VARIABLE schema_files)
list(TRANSFORM services APPEND .proto OUTPUT_VARIABLE service_files)
list(TRANSFORM schemas REPLACE "(.+)" "${generated}/\\1.pb.cc" OUTPUT_VARIABLE message_sources)
list(TRANSFORM services REPLACE "(.+)" "${generated}/\\1.grpc.pb.cc" OUTPUT_VARIABLE stub_sources)
list(TRANSFORM message_sources REPLACE "cc$" "h" OUTPUT_VARIABLE message_headers)
list(TRANSFORM stub_sources REPLACE "cc$" "h" OUTPUT_VARIABLE stub_headers)
add_custom_command(
  OUTPUT ${message_sources} ${stub_sources} ${message_headers} ${stub_headers}
  COMMAND protobuf::protoc --cpp_out=${generated} ${schema_files}
  COMMAND protobuf::protoc --grpc_out=${generated}
    --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${service_files}
  DEPENDS ${schema_files}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
add_custom_target(gradwire_generated DEPENDS ${message_headers} ${stub_headers})

# Generated code is not held to our warnings.
add_library(gradwire_schema STATIC ${message_sources} ${stub_sources})
add_dependencies(gradwire_schema gradwire_generated)
target_include_directories(gradwire_schema SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(gradwire_schema PUBLIC gRPC::grpc++ protobuf::libprotobuf)
set_source_files_properties(${message_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

gradwire_library(gradwire_proto channel.cc convert.cc credentials.cc policy.cc)
target_link_libraries(gradwire_proto PUBLIC gradwire_common gradwire_schema PRIVATE OpenSSL::Crypto)

gradwire_library(gradwire_program program.cc)
gradwire_unoptimised(gradwire_program)
target_compile_definitions(gradwire_program PRIVATE GRADWIRE_VERSION="${PROJECT_VERSION}")
target_link_libraries(gradwire_program
  PUBLIC CLI11::CLI11 absl::status absl::log
  PRIVATE absl::log_initialize absl::log_sink_registry)
