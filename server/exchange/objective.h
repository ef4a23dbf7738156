// The objective of a weights exchange: which ranks it has, what each weighs, and what those that
// disagree must be told. It follows from the ledger's marks, so a restart changes none of it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>

#include "server/exchange/aggregator.h"

namespace gradwire::server {

class Objective {
 public:
  // The `dropped` ranks, and those that the guard has set aside, are no part of it.
  Objective(const std::map<uint32_t, stored::v1::Mark>& marks, std::set<uint32_t> dropped);

  // In percent, once a rank has measured it.
  std::optional<uint32_t> disagreement() const;
  bool disagrees() const;
  // By rank. They sum to 1.
  std::map<uint32_t, double> Shares() const;

  // Takes in the round of these pushes, and gives its result a Balance if the ranks disagree.
  void Conclude(const std::map<uint32_t, DecodedPush>& pushes, bool samples_ranks,
                RoundInput& round);

 private:
  struct Site {
    uint64_t trained_round;
    uint64_t weight;
    std::optional<uint32_t> disagreement;
  };

  void Note(const stored::v1::Mark& mark);

  std::set<uint32_t> dropped_;
  std::map<uint32_t, Site> sites_;
};

}  // namespace gradwire::server
