// What an exchange tells those who wait: who holds them up, and whether anything is moving.
#pragma once

#include <string>
#include <vector>

#include "server/exchange/first_weights.h"

namespace gradwire::server {

// Not thread-safe.
class Holdups {
 public:
  // The arguments outlive it.
  Holdups(const CoordinatorContext& context, const Ledger& ledger, const Streams& streams,
          const OpenRound& round, const FirstWeights& first)
      : context_(context), ledger_(ledger), streams_(streams), round_(round), first_(first) {}

  // Sends a Waiting to each of these streams for which one is due.
  void Tell(Streams& streams, absl::Time now) const;
  void Describe(absl::Time now, v1::ExchangeInfo& info) const;

 private:
  // Those who hold up a request.
  struct Awaited {
    std::vector<uint32_t> ranks;
    std::string text;
    Membership::Activity activity;
    bool waits_elsewhere = false;
  };

  Awaited WhoIsAwaited(bool by_ready, absl::Time now) const;
  std::string DescribeSupply(absl::Time now) const;

  const CoordinatorContext& context_;
  const Ledger& ledger_;
  const Streams& streams_;
  const OpenRound& round_;
  const FirstWeights& first_;
};

}  // namespace gradwire::server
