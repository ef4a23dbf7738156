#include <algorithm>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>

#include "gradwire/publication.h"
#include "proto/policy.h"
#include "worker/client/publication/publication_source.h"
#include "worker/client/publication/training_source.h"

namespace gradwire {
namespace {

// The server answers a follower that waits at least this often, which shows that the link lives.
constexpr double kLongestWaitSeconds = 5;
// What a link may take beyond the timeout, so that a timeout of 0 still gets an answer.
constexpr double kAnswerSeconds = 2;
// Only a publication can hold an answer back, so all else is asked for again.
constexpr absl::Duration kPollInterval = absl::Milliseconds(100);

}  // namespace

class Follower::Impl {
 public:
  Impl(std::shared_ptr<client::Session> session, std::vector<ModelTensor> model,
       FollowerOptions options)
      : session_(std::move(session)),
        model_(std::move(model)),
        options_(std::move(options)),
        publication_(*session_, model_, options_, downloaded_) {}

  client::Session& session() const { return *session_; }

  std::optional<uint64_t> downloaded() const {
    const absl::ReaderMutexLock lock(downloaded_.mutex);
    return downloaded_.number;
  }

  // A version below `or_below` ends the wait too.
  absl::StatusOr<uint64_t> Download(const WantedVersion& wanted, uint64_t or_below = 0) {
    ABSL_RETURN_IF_ERROR(session_->Check());
    const double timeout = wanted.timeout_seconds.value_or(session_->options().timeout_seconds);
    if (!(timeout >= 0)) return Invalid("timeout must not be negative, not ", timeout);
    const absl::MutexLock lock(downloading_);
    const client::CallScope call = session_->EnterCall();
    const absl::Time start = SteadyNow();
    Deadline deadline =
        session_->NewDeadline([&] { return Describe(wanted); }, timeout + kAnswerSeconds);
    while (true) {
      const double left = std::max(0.0, timeout - SecondsSince(start));
      ABSL_ASSIGN_OR_RETURN(const Offer offer,
                            Refresh(wanted, std::min(left, kLongestWaitSeconds), deadline));
      const std::optional<uint64_t> held = offer.current ? downloaded() : std::nullopt;
      if (held && (wanted.exact ? *held == wanted.number : *held >= wanted.number)) return *held;
      if (held && *held < or_below) return *held;
      if (wanted.exact && offer.newest > wanted.number) {
        return absl::NotFoundError(absl::StrCat(
            "version ", wanted.number, " is gone: the server has version ", *offer.newest,
            ", and no changes that lead from this follower's weights to that one"));
      }
      // A download that has outlasted the timeout goes on to a version that is there.
      if (SecondsSince(start) >= timeout && !(offer.newest >= wanted.number))
        return TimedOut(wanted, timeout, offer);
      deadline.Renew();
      if (!offer.waits) absl::SleepFor(kPollInterval);
      if (!deadline.Continue()) return deadline.ended();
    }
  }

  absl::StatusOr<uint64_t> Swap(
      absl::FunctionRef<absl::Status(std::span<const FollowedTensor>)> write) {
    ABSL_RETURN_IF_ERROR(session_->Check());
    const absl::MutexLock lock(downloaded_.mutex);
    if (!downloaded_.number) return Refused("the follower has downloaded no version");
    ABSL_RETURN_IF_ERROR(client::CheckFrozen(downloaded_.frozen, model_, options_));
    ABSL_RETURN_IF_ERROR(write(downloaded_.tensors));
    for (FollowedTensor& tensor : downloaded_.tensors) tensor.changed = false;
    return *downloaded_.number;
  }

 private:
  struct Offer {
    std::optional<uint64_t> newest = std::nullopt;
    bool current = false;  // Whether the downloaded version is one of the server's.
    bool waits = false;    // Whether the server holds back an answer without news.
  };

  absl::StatusOr<Offer> Refresh(const WantedVersion& wanted, double wait_seconds,
                                Deadline& deadline) {
    if (options_.source != WeightsSource::kTraining) {
      ABSL_ASSIGN_OR_RETURN(const v1::Newest newest,
                            publication_.Refresh(wanted, wait_seconds, deadline));
      if (newest.has_version()) {
        if (training_ && !publication_.shown()) downloaded_.Drop();
        training_.reset();
        const uint64_t number = newest.version().number();
        return Offer{number > 0 ? std::optional(number) : std::nullopt, newest.reached() > 0, true};
      }
      if (options_.source == WeightsSource::kPublisher || !newest.training()) return Offer();
    }
    if (publication_.shown()) training_.reset();
    publication_.Release();
    if (!training_) training_.emplace(*session_, model_, options_, downloaded_);
    ABSL_ASSIGN_OR_RETURN(const bool has_weights, training_->Refresh(deadline));
    return has_weights ? Offer{downloaded(), true} : Offer();
  }

  std::string Describe(const WantedVersion& wanted) const {
    if (std::string transfer = publication_.DescribeTransfer(); !transfer.empty()) return transfer;
    return absl::StrCat("following ", Quote(options_.name), " to version ", wanted.number,
                        training_ ? ", " + training_->Describe() : "");
  }

  absl::Status TimedOut(const WantedVersion& wanted, double timeout, const Offer& offer) const {
    const std::string what =
        absl::StrCat("timed out after ", timeout, " s, waiting for ", Quote(options_.name),
                     " of job ", Quote(session_->join().job()));
    return absl::DeadlineExceededError(
        offer.newest ? absl::StrCat(what, " to reach version ", wanted.number, "; the newest is ",
                                    *offer.newest)
                     : absl::StrCat(what, ", of which nothing has been published"));
  }

  const std::shared_ptr<client::Session> session_;
  const std::vector<ModelTensor> model_;
  const FollowerOptions options_;
  client::DownloadedVersion downloaded_;

  absl::Mutex downloading_;  // Held while either source is used.
  client::PublicationSource publication_;
  std::optional<client::TrainingSource> training_;
};

absl::StatusOr<std::unique_ptr<Follower>> Follower::Open(std::vector<ModelTensor> model,
                                                         FollowerOptions options) {
  ABSL_RETURN_IF_ERROR(ValidateName("publication", options.name));
  ABSL_ASSIGN_OR_RETURN(auto session, client::Session::WithoutRank(options.connection));
  return std::unique_ptr<Follower>(new Follower(
      std::make_unique<Impl>(std::move(session), std::move(model), std::move(options))));
}

Follower::Follower(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Follower::~Follower() {
  if (impl_->session().forked()) std::ignore = impl_.release();
}

absl::StatusOr<uint64_t> Follower::Download(const WantedVersion& wanted) {
  return impl_->Download(wanted);
}

absl::StatusOr<uint64_t> Follower::DownloadNext() {
  const std::optional<uint64_t> held = downloaded();
  return held ? impl_->Download({*held + 1}, *held) : impl_->Download({});
}

std::optional<uint64_t> Follower::downloaded() const {
  return impl_->session().forked() ? std::nullopt : impl_->downloaded();
}

absl::StatusOr<uint64_t> Follower::Swap(
    absl::FunctionRef<absl::Status(std::span<const FollowedTensor>)> write) {
  return impl_->Swap(write);
}

Stats Follower::stats() const {
  return impl_->session().forked() ? Stats() : impl_->session().meter().Read();
}

void Follower::Close() { impl_->session().Close(); }

}  // namespace gradwire
