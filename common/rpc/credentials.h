// Reading certificates, keys and tokens, with errors that say what is wrong. No error
// quotes a secret.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradwire {

// The text of a PEM file that holds at least one certificate.
absl::StatusOr<std::string> ReadCertificates(const std::string& path);

struct KeyPair {
  std::string certificates;
  std::string key;
};

// Checks that the key belongs to the first certificate.
absl::StatusOr<KeyPair> ReadKeyPair(const std::string& certificate_path,
                                    const std::string& key_path);

// Drops surrounding white space and a byte-order mark, and refuses what a header cannot carry.
absl::StatusOr<std::string> CleanToken(std::string_view text);
absl::StatusOr<std::string> ReadToken(const std::string& path);

}  // namespace gradwire
