// The server's own tokens and certificates, which it reads again while it runs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/rpc/server_tls.h"
#include "server/access/own_token.h"
#include "server/config/options.h"

namespace gradwire::server {

// No two of its tokens are the same. Not thread-safe.
class Secrets {
 public:
  static absl::StatusOr<Secrets> Read(const ServerOptions& options);

  // Makes the tokens that the options lack: the operator's, if sites have theirs, and that of the
  // pages, if callers must say who they are. `folder` is the state folder, or empty.
  absl::Status Complete(const std::string& folder, bool has_sites);

  // Says whether anything has changed. What cannot be used stays as it was, and is logged once.
  bool Reload();

  const ServerTls& tls() const { return tls_; }
  // Empty for none.
  const std::string& token() const { return tokens_.of_operator.value; }
  const std::string& worker_token() const { return tokens_.of_workers.value; }
  const std::string& http_token() const { return tokens_.of_pages.value; }
  // For the operator: a line for each token that is not from a flag, or that guards the pages.
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  struct TokenFile {
    std::string path;
    std::string value = "";

    absl::StatusOr<bool> Read();
  };
  struct Tokens {
    TokenFile of_operator;
    TokenFile of_workers;
    TokenFile of_pages;

    absl::Status CheckDistinct() const;
  };

  absl::Status Make(const std::string& folder, const std::string& name, TokenFile& file);

  ServerTls tls_;
  bool certifies_clients_ = false;
  Tokens tokens_;
  std::vector<std::unique_ptr<OwnToken>> made_;
  std::vector<std::string> notes_;
  absl::Status trouble_;
};

}  // namespace gradwire::server
