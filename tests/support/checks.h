// Matchers and files for tests.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "absl/log/check.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "common/base/file.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

#define ASSERT_OK(expression) ASSERT_THAT(expression, ::gradwire::IsOk())
#define EXPECT_OK(expression) EXPECT_THAT(expression, ::gradwire::IsOk())

namespace gradwire {

using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pointwise;

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

MATCHER(IsOk, "") {
  *result_listener << StatusOf(arg);
  return StatusOf(arg).ok();
}

// An error whose message contains `text`.
MATCHER_P(FailsWith, text, "") {
  *result_listener << StatusOf(arg);
  return !StatusOf(arg).ok() && absl::StrContains(StatusOf(arg).message(), text);
}

inline std::string DataPath(const std::string& name) { return GRADWIRE_TEST_DATA "/" + name; }

inline std::string ReadData(const std::string& name) {
  return ReadFile(DataPath(name), 1 << 24).value();
}

class ScratchFolder {
 public:
  ScratchFolder() : path_(testing::TempDir() + "gradwire-XXXXXX") { CHECK(mkdtemp(path_.data())); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace gradwire
