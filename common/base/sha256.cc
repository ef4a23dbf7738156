#include "common/base/sha256.h"

#include <memory>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"
#include "openssl/evp.h"

namespace gradwire {

Sha256Digest Sha256(std::span<const std::string_view> parts) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  CHECK(EVP_DigestInit_ex(hash.get(), EVP_sha256(), nullptr));
  for (std::string_view part : parts) CHECK(EVP_DigestUpdate(hash.get(), part.data(), part.size()));
  Sha256Digest digest;
  CHECK(EVP_DigestFinal_ex(hash.get(), digest.data(), nullptr));
  return digest;
}

std::string Sha256Hex(std::span<const std::string_view> parts) {
  const Sha256Digest digest = Sha256(parts);
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

}  // namespace gradwire
