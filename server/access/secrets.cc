#include "server/access/secrets.h"

#include <filesystem>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "server/storage/state_file.h"

namespace gradwire::server {

absl::StatusOr<bool> Secrets::TokenFile::Read() {
  if (path.empty()) return false;
  ABSL_ASSIGN_OR_RETURN(const std::string token, ReadToken(path));
  // A pipe can be read only once.
  if (std::error_code ignored; std::filesystem::is_other(path, ignored)) path.clear();
  return std::exchange(value, token) != token;
}

absl::Status Secrets::Tokens::CheckDistinct() const {
  const auto same = [](const TokenFile& a, const TokenFile& b) {
    return !a.value.empty() && a.value == b.value;
  };
  if (same(of_workers, of_operator))
    return Invalid("--worker-token-file holds the operator's token; give the workers another");
  if (same(of_pages, of_operator) || same(of_pages, of_workers)) {
    return Invalid(
        "--http-token-file holds a token that can change jobs; give the pages another, or leave "
        "the flag out");
  }
  return absl::OkStatus();
}

absl::StatusOr<Secrets> Secrets::Read(const ServerOptions& options) {
  Secrets secrets;
  Tokens& tokens = secrets.tokens_;
  tokens = {{options.token_file}, {options.worker_token_file}, {options.http_token_file}};
  if (options.token_file.empty() && !options.token.empty()) {
    ABSL_ASSIGN_OR_RETURN(tokens.of_operator.value, CleanToken(options.token));
  }
  for (TokenFile* file : {&tokens.of_operator, &tokens.of_workers, &tokens.of_pages})
    ABSL_RETURN_IF_ERROR(file->Read().status());
  ABSL_RETURN_IF_ERROR(tokens.CheckDistinct());
  ABSL_ASSIGN_OR_RETURN(
      secrets.tls_, ServerTls::Read({options.tls_cert, options.tls_key, options.tls_client_ca}));
  secrets.certifies_clients_ = !options.tls_client_ca.empty();
  return secrets;
}

absl::Status Secrets::Make(const std::string& folder, const std::string& name, TokenFile& file) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<OwnToken> own, OwnToken::In(folder, name));
  file.path = own->path();
  made_.push_back(std::move(own));
  return file.Read().status();
}

absl::Status Secrets::Complete(const std::string& folder, bool has_sites) {
  if (token().empty() && (has_sites || !worker_token().empty())) {
    ABSL_RETURN_IF_ERROR(Make(folder, kOperatorTokenFile, tokens_.of_operator));
    notes_.push_back("workers have tokens, so the operator needs the one in " +
                     tokens_.of_operator.path);
  }
  if (http_token().empty() && (!token().empty() || certifies_clients_))
    ABSL_RETURN_IF_ERROR(Make(folder, kHttpTokenFile, tokens_.of_pages));
  if (!http_token().empty()) {
    const std::string& path = tokens_.of_pages.path;
    notes_.push_back("the status page and the metrics need the token in " +
                     (path.empty() ? "--http-token-file" : path));
  }
  return tokens_.CheckDistinct();
}

bool Secrets::Reload() {
  Tokens fresh = tokens_;
  bool changed = false;
  absl::Status trouble;
  const auto note = [&](const absl::StatusOr<bool>& read) {
    changed |= read.value_or(false);
    trouble.Update(read.status());
  };
  for (TokenFile* file : {&fresh.of_operator, &fresh.of_workers, &fresh.of_pages})
    note(file->Read());
  if (const absl::Status distinct = fresh.CheckDistinct(); distinct.ok()) {
    tokens_ = std::move(fresh);
  } else {
    changed = false;
    trouble.Update(distinct);
  }
  note(tls_.Reload());
  if (std::exchange(trouble_, trouble) != trouble && !trouble.ok())
    LOG(WARNING) << "error: the server keeps the credentials that it has: " << trouble.message();
  if (changed) LOG(INFO) << "the server has read new credentials";
  return changed;
}

}  // namespace gradwire::server
