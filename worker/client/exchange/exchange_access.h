// What our own layers and tests need of an Exchange and a Replica, and users do not.
#pragma once

#include <memory>
#include <utility>

#include "gradwire/training.h"

namespace gradwire::client {

struct ExchangeAccess {
  static Participant& participant(Exchange& exchange) { return *exchange.participant_; }
  // `session` may be null.
  static std::unique_ptr<Exchange> Wrap(std::shared_ptr<Session> session,
                                        std::unique_ptr<Participant> participant);
  static std::unique_ptr<Replica> Wrap(std::unique_ptr<Exchange> exchange,
                                       const TrainingOptions& options) {
    return std::unique_ptr<Replica>(new Replica(std::move(exchange), options, false));
  }
};

}  // namespace gradwire::client
