# What the wheel holds when scikit-build-core runs the build, and what the CMake package holds
# otherwise.
set(bundle ${PROJECT_SOURCE_DIR}/scripts/bundle.py)

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  install(TARGETS _native DESTINATION gradwire)
  install(TARGETS gradwire-jobs gradwire-server DESTINATION gradwire/bin)
  install(FILES worker/python/_gradwire_programs.py DESTINATION .)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND \"${Python_EXECUTABLE}\"
    \"${bundle}\" wheel \"$ENV{CONDA_PREFIX}\" \"\${CMAKE_INSTALL_PREFIX}/gradwire\")")
  return()
endif()

set(programs gradwire-jobs gradwire-server)
set(libraries gradwire_client gradwire_common gradwire_proto gradwire_rpc gradwire_schema)
if(GRADWIRE_TORCH)
  list(APPEND programs gradwire-worker)
  list(APPEND libraries gradwire_torch)
endif()
foreach(target IN LISTS programs libraries)
  string(REGEX REPLACE "^gradwire[-_]" "" short_name ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${short_name} INSTALL_RPATH "$ORIGIN/../lib")
endforeach()
install(TARGETS ${programs} ${libraries} EXPORT gradwire
  ARCHIVE DESTINATION lib RUNTIME DESTINATION bin INCLUDES DESTINATION include)

install(DIRECTORY include/gradwire DESTINATION include)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(gradwire-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/gradwire-config.cmake.in gradwire-config.cmake @ONLY)
install(EXPORT gradwire FILE gradwire-targets.cmake NAMESPACE gradwire:: DESTINATION lib/cmake/gradwire)
install(FILES ${PROJECT_BINARY_DIR}/gradwire-config.cmake
  ${PROJECT_BINARY_DIR}/gradwire-config-version.cmake DESTINATION lib/cmake/gradwire)
