#include "server/web/connection.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "common/base/errors.h"

namespace gradwire::server {
namespace {

std::unique_ptr<BIO, void (*)(BIO*)> Reading(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

}  // namespace

absl::StatusOr<TlsContext> MakeTlsContext(const KeyPair& pair) {
  if (pair.certificates.empty()) return TlsContext();
  TlsContext context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  const auto chain = Reading(pair.certificates);
  const auto next = [&] { return PEM_read_bio_X509(chain.get(), nullptr, nullptr, nullptr); };
  const std::unique_ptr<X509, void (*)(X509*)> own(next(), X509_free);
  const std::unique_ptr<EVP_PKEY, void (*)(EVP_PKEY*)> key(
      PEM_read_bio_PrivateKey(Reading(pair.key).get(), nullptr, nullptr, nullptr), EVP_PKEY_free);
  const bool usable =
      context && SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION) == 1 &&
      SSL_CTX_use_cert_and_key(context.get(), own.get(), key.get(), nullptr, 1) == 1;
  for (X509* issuer = next(); issuer != nullptr; issuer = next()) {
    if (usable) SSL_CTX_add1_chain_cert(context.get(), issuer);
    X509_free(issuer);
  }
  ERR_clear_error();
  if (!usable) return Refused("OpenSSL refuses the certificate for the HTTP port");
  SSL_CTX_set_mode(context.get(), SSL_MODE_ENABLE_PARTIAL_WRITE);
  return context;
}

Connection::Connection(int fd, const TlsContext& tls)
    : fd_(fd),
      tls_(tls ? SSL_new(tls.get()) : nullptr),
      encrypted_(tls != nullptr),
      awaited_event_(POLLIN) {
  if (tls_ == nullptr) return;
  SSL_set_fd(tls_, fd);
  SSL_set_accept_state(tls_);
}

Connection::~Connection() {
  if (tls_ != nullptr && SSL_is_init_finished(tls_) == 1) SSL_shutdown(tls_);
  SSL_free(tls_);
  ERR_clear_error();
  close(fd_);
}

std::optional<size_t> Connection::AfterTls(int count) {
  if (count > 0) return count;
  const int error = SSL_get_error(tls_, count);
  ERR_clear_error();
  if (error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE) return std::nullopt;
  awaited_event_ = error == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT;
  return 0;
}

std::optional<size_t> Connection::Receive(std::span<char> into) {
  awaited_event_ = POLLIN;
  if (encrypted_) {
    return tls_ != nullptr ? AfterTls(SSL_read(tls_, into.data(), static_cast<int>(into.size())))
                           : std::nullopt;
  }
  const ssize_t count = recv(fd_, into.data(), into.size(), 0);
  if (count > 0 || (count < 0 && errno == EAGAIN)) return std::max<ssize_t>(count, 0);
  return std::nullopt;
}

std::optional<size_t> Connection::Send(std::string_view bytes) {
  awaited_event_ = POLLOUT;
  if (encrypted_)
    return AfterTls(
        SSL_write(tls_, bytes.data(), static_cast<int>(std::min<size_t>(bytes.size(), INT32_MAX))));
  const ssize_t count = send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (count >= 0 || errno == EAGAIN) return std::max<ssize_t>(count, 0);
  return std::nullopt;
}

}  // namespace gradwire::server
