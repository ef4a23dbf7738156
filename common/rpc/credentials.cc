#include "common/rpc/credentials.h"

#include <algorithm>
#include <memory>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "openssl/crypto.h"
#include "openssl/err.h"
#include "openssl/pem.h"

namespace gradwire {
namespace {

constexpr uint64_t kMaxCredentialBytes = 16 << 20;
constexpr size_t kMaxTokenBytes = 4096;

// gRPC's threads may still be closing a connection when the process exits, and would crash if
// OpenSSL had freed its locks by then. Only OpenSSL's first user can turn that clean-up off.
[[gnu::constructor]] void KeepOpenSslAtExit() {
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
}

template <typename T, typename Read>
std::unique_ptr<T, void (*)(T*)> ParsePem(const std::string& text, Read read, void (*free)(T*)) {
  const std::unique_ptr<BIO, void (*)(BIO*)> source(
      BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all);
  // Without a callback, OpenSSL would stop to ask for a password on the terminal.
  const auto no_password = [](char*, int, int, void*) { return -1; };
  T* parsed = read(source.get(), nullptr, no_password, nullptr);
  ERR_clear_error();
  return {parsed, free};
}

}  // namespace

absl::StatusOr<std::string> ReadCertificates(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(std::string text, ReadFile(path, kMaxCredentialBytes));
  if (!ParsePem(text, PEM_read_bio_X509, X509_free)) {
    return Refused(Quote(path), " holds no PEM certificate");
  }
  return text;
}

absl::StatusOr<KeyPair> ReadKeyPair(const std::string& certificate_path,
                                    const std::string& key_path) {
  KeyPair pair;
  ABSL_ASSIGN_OR_RETURN(pair.certificates, ReadCertificates(certificate_path));
  ABSL_ASSIGN_OR_RETURN(pair.key, ReadFile(key_path, kMaxCredentialBytes));
  const auto key = ParsePem(pair.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!key) return Refused(Quote(key_path), " holds no PEM private key without a password");
  const auto certificate = ParsePem(pair.certificates, PEM_read_bio_X509, X509_free);
  if (X509_check_private_key(certificate.get(), key.get()) != 1) {
    ERR_clear_error();
    return Refused("the key ", Quote(key_path), " does not belong to the certificate ",
                   Quote(certificate_path));
  }
  return pair;
}

absl::StatusOr<std::string> CleanToken(std::string_view text) {
  const std::string_view token =
      absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  const auto visible = [](char c) { return absl::ascii_isgraph(static_cast<unsigned char>(c)); };
  if (token.empty() || token.size() > kMaxTokenBytes || !std::ranges::all_of(token, visible)) {
    return Invalid("a token must be one line of 1 to ", kMaxTokenBytes,
                   " ASCII characters without spaces");
  }
  return std::string(token);
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxCredentialBytes));
  absl::StatusOr<std::string> token = CleanToken(text);
  if (!token.ok()) return Refused(Quote(path), ": ", token.status().message());
  return token;
}

}  // namespace gradwire
