#include <cstdlib>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "gtest/gtest.h"

int main(int argc, char** argv) {
  // Property tests are seeded, unless RC_PARAMS asks for something else.
  setenv("RC_PARAMS", "seed=1 max_success=300 noshrink=1", /*replace=*/0);
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
