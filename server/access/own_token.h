// The tokens that a server makes.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace gradwire::server {

// 256 random bits, in hexadecimal.
absl::StatusOr<std::string> RandomToken();

// A token that the server needs and was not given, in a file that only the server's user can read.
class OwnToken {
 public:
  // Uses the file of that name in `folder`, and makes it if there is none. Without a folder, or
  // without room in it, the file is in memory and lasts as long as the result.
  static absl::StatusOr<std::unique_ptr<OwnToken>> In(const std::string& folder,
                                                      const std::string& name);
  OwnToken(const OwnToken&) = delete;
  OwnToken& operator=(const OwnToken&) = delete;
  ~OwnToken();

  const std::string& path() const { return path_; }

 private:
  OwnToken() = default;

  std::string path_;
  int memory_fd_ = -1;
};

}  // namespace gradwire::server
