#include "server/access/secrets.h"

#include <filesystem>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"

namespace gradwire::server {

absl::StatusOr<bool> Secrets::TokenFile::Read() {
  if (path.empty()) return false;
  ABSL_ASSIGN_OR_RETURN(const std::string token, ReadToken(path));
  // A pipe can be read only once.
  if (std::error_code ignored; std::filesystem::is_other(path, ignored)) path.clear();
  return std::exchange(value, token) != token;
}

absl::StatusOr<Secrets> Secrets::Read(const ServerOptions& options) {
  Secrets secrets;
  secrets.token_ = {options.token_file};
  secrets.http_token_ = {options.http_token_file};
  if (options.token_file.empty() && !options.token.empty()) {
    ABSL_ASSIGN_OR_RETURN(secrets.token_.value, CleanToken(options.token));
  }
  ABSL_RETURN_IF_ERROR(secrets.token_.Read().status());
  ABSL_RETURN_IF_ERROR(secrets.http_token_.Read().status());
  ABSL_ASSIGN_OR_RETURN(
      secrets.tls_, ServerTls::Read({options.tls_cert, options.tls_key, options.tls_client_ca}));
  return secrets;
}

bool Secrets::Reload() {
  bool changed = false;
  absl::Status trouble;
  for (const absl::StatusOr<bool>& read : {tls_.Reload(), token_.Read(), http_token_.Read()}) {
    changed |= read.value_or(false);
    trouble.Update(read.status());
  }
  if (std::exchange(trouble_, trouble) != trouble && !trouble.ok())
    LOG(WARNING) << "error: the server keeps the credentials that it has: " << trouble.message();
  if (changed) LOG(INFO) << "the server has read new credentials";
  return changed;
}

}  // namespace gradwire::server
