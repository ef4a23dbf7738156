// The two macros that we use of this header, which the Abseil of check.sh is too old to have.
#pragma once

#include <utility>

#include "absl/status/statusor.h"

#define ABSL_RETURN_IF_ERROR(...)                                 \
  if (const absl::Status failure = (__VA_ARGS__); failure.ok()) { \
  } else                                                          \
    return failure

#define ABSL_ASSIGN_OR_RETURN(target, ...) \
  GRADWIRE_ASSIGN_BY(GRADWIRE_RESULT(__COUNTER__), target, __VA_ARGS__)
#define GRADWIRE_RESULT(number) GRADWIRE_RESULT_NAMED(number)
#define GRADWIRE_RESULT_NAMED(number) result_##number
#define GRADWIRE_ASSIGN_BY(result, target, ...) \
  auto result = (__VA_ARGS__);                  \
  if (!result.ok()) return result.status();     \
  target = *std::move(result)
