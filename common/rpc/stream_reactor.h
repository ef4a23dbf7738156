// The base of every streaming call. It finishes exactly once, from whichever thread, and it reads
// the next request only when the last has been handled and its replies have left, so a client can
// never make it queue more.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"
#include "common/rpc/channel.h"
#include "common/rpc/listen.h"
#include "common/rpc/stream_host.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"

namespace gradwire {

template <typename In, typename Out>
class StreamReactor : public grpc::ServerBidiReactor<In, Out>,
                      public Endable,
                      public std::enable_shared_from_this<StreamReactor<In, Out>> {
 public:
  // Gives successive messages, then nothing.
  using Source = absl::AnyInvocable<std::optional<Out>()>;

  explicit StreamReactor(StreamHost& host) : stream_host_(host) {}

  // Starts the call. The reactor keeps itself alive until gRPC is done with it.
  StreamReactor* Begin(grpc::CallbackServerContext& context) {
    context_ = &context;
    self_ = this->shared_from_this();
    absl::StatusOr<std::shared_ptr<Caller>> caller = stream_host_.Authenticate(context);
    caller_ = caller.value_or(nullptr);
    if (!caller.ok()) {
      End(caller.status());
    } else if (const absl::Status files = CheckFileLimit(); !files.ok()) {
      End(files);
    } else if (const absl::Status added = stream_host_.streams.Add(self_); !added.ok()) {
      Refuse(added);
    } else {
      ReadNext();
    }
    return this;
  }

  void End(const absl::Status& status) final {
    const absl::MutexLock lock(mutex_);
    if (!outcome_) outcome_ = status;
    Advance();
  }

  absl::Status CheckNotRevoked() const final { return caller_->CheckNotRevoked(); }

 protected:
  Caller& caller() const { return *caller_; }

  // Runs on a gRPC thread, and must lead to ReadNext or End.
  virtual void OnRequest(In request) = 0;
  // Runs once, when the call is over.
  virtual void OnClosed() {}
  // Runs in place of OnRequest when the client has no more, and gives the call's status.
  virtual absl::Status OnLastRequest() { return absl::OkStatus(); }

  void ReadNext() {
    const absl::MutexLock lock(mutex_);
    wants_read_ = true;
    Advance();
  }

  void Write(Source source) {
    const absl::MutexLock lock(mutex_);
    sources_.push_back(std::move(source));
    Advance();
  }

  // Writes one message, and then reads the next request.
  void Answer(Out message) {
    Write([next = std::optional(std::move(message))]() mutable {
      return std::exchange(next, std::nullopt);
    });
    ReadNext();
  }

  void Refuse(const absl::Status& status) {
    stream_host_.Report(status);
    End(status);
  }

  template <typename Derived>
  std::shared_ptr<Derived> Shared() {
    return std::static_pointer_cast<Derived>(this->shared_from_this());
  }

 private:
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (outcome_) sources_.clear();
    if (writing_ || finished_) return;
    for (; !sources_.empty(); sources_.pop_front()) {
      if (std::optional<Out> next = sources_.front()()) {
        outgoing_ = *std::move(next);
        writing_ = true;
        this->StartWrite(&outgoing_);
        return;
      }
    }
    if (outcome_ || client_done_) {
      finished_ = true;
      this->Finish(ToGrpc(outcome_.value_or(absl::OkStatus()), *context_));
    } else if (std::exchange(wants_read_, false)) {
      this->StartRead(&incoming_);
    }
  }

  void OnReadDone(bool ok) final {
    if (ok) {
      if (const absl::Status allowed = caller_->Authorize(incoming_); !allowed.ok())
        return Refuse(allowed);
      const BufferPool::Scope buffers(stream_host_.buffers);
      OnRequest(std::exchange(incoming_, {}));
    } else if (const absl::Status status = OnLastRequest(); !status.ok()) {
      Refuse(status);
    } else {
      // The client has closed its side, so the replies queued so far are the last.
      const absl::MutexLock lock(mutex_);
      client_done_ = true;
      Advance();
    }
  }

  void OnWriteDone(bool ok) final {
    const absl::MutexLock lock(mutex_);
    writing_ = false;
    outgoing_ = {};
    if (!ok && !outcome_) outcome_ = absl::CancelledError();
    Advance();
  }

  void OnCancel() final { End(absl::CancelledError()); }

  void OnDone() final {
    const std::shared_ptr<StreamReactor> self = std::move(self_);
    stream_host_.streams.Remove(self);
    OnClosed();
  }

  StreamHost& stream_host_;
  grpc::CallbackServerContext* context_ = nullptr;
  std::shared_ptr<StreamReactor> self_;
  std::shared_ptr<Caller> caller_;
  In incoming_;

  absl::Mutex mutex_;
  Out outgoing_ ABSL_GUARDED_BY(mutex_);
  std::deque<Source> sources_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mutex_);
  bool wants_read_ ABSL_GUARDED_BY(mutex_) = false;
  bool client_done_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire
