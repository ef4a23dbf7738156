// The Transport over gRPC. Its thread moves bytes while the caller computes. A caller that waits
// takes the work over, so a round without overlap costs no switch of threads, and never starts one.
#pragma once

#include <memory>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "common/rpc/exchange_connection.h"
#include "worker/client/exchange/transport.h"
#include "worker/client/session/session.h"

namespace gradwire::client {

// A forked child must not destroy it.
class IoThread : public Transport {
 public:
  // `client` outlives it.
  IoThread(std::shared_ptr<Session> session, RoundClient& client);
  ~IoThread() override;

  void Begin() override;
  absl::Status Poll() override;
  bool done() override;
  absl::Status Wait() override { return Run(/*yields=*/false); }
  absl::Status WaitOrYield() override { return Run(/*yields=*/true); }
  absl::Status Linger(absl::Duration longest) override;
  void Pause() override;
  void Disconnect() override;
  absl::Status Check() const override { return session_->Check(); }
  void Tell(std::string_view text) const override { session_->Tell(text); }

 private:
  enum class State : uint8_t { kIdle, kRunning, kPausing, kEnding };

  void Work();
  // On the caller's thread.
  absl::Status Run(bool yields);

  const std::shared_ptr<Session> session_;
  RoundClient& client_;
  const std::string exchange_;
  ExchangeConnection connection_;

  absl::Mutex mutex_;
  State state_ ABSL_GUARDED_BY(mutex_) = State::kIdle;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);  // The thread's, until a Wait has returned it.
  std::thread thread_;
};

}  // namespace gradwire::client
