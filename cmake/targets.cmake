# Settings that all our targets share.

function(gradwire_target name)
  target_compile_features(${name} PUBLIC cxx_std_20)
  target_include_directories(${name} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_compile_options(${name} PRIVATE
    # A fused multiply-add, which compilers use on Arm, rounds differently, and every machine must
    # compute the same bits.
    -ffp-contract=off
    -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion -Wno-missing-field-initializers
    # Abseil's status macros trip this after any `if` without braces, and are written to be safe there.
    -Wno-dangling-else
    $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety>
    $<$<BOOL:${GRADWIRE_WERROR}>:-Werror>)
endfunction()

# Sets `out` to the sources in those folders and below.
function(gradwire_sources out)
  list(TRANSFORM ARGN APPEND /*.cc OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${patterns})
  set(${out} ${found} PARENT_SCOPE)
endfunction()

function(gradwire_library name)
  add_library(${name} STATIC ${ARGN})
  gradwire_target(${name})
endfunction()

function(gradwire_program name)
  add_executable(${name} ${ARGN})
  gradwire_target(${name})
endfunction()
