// Auto with a ratio. Each step earns bytes, and each round is charged what it really took. No
// choice depends on a clock.
#pragma once

#include "worker/client/schedule/pacer.h"

namespace gradwire::client {

class RatioPacer : public Pacer {
 public:
  // With `local_steps` of 1, it chooses the steps of a round.
  RatioPacer(Rule rule, double ratio, uint64_t local_steps)
      : rule_(rule), ratio_(ratio), local_steps_(local_steps) {}

  bool Due(const Demand& demand, bool landed) const override;
  bool ContextCodingPays(int world_size) const override;
  Allowance Allow(const Demand& demand, Coding coding) override;
  void NoteRound(const RoundCost& cost) override;
  std::string Describe() const override;
  void Save(stored::v1::Pacing& state) const override;
  void Load(const stored::v1::Pacing& state) override;

  // Refuses `local_steps` that earn less than the smallest round takes.
  absl::Status Check(const Demand& demand) const override;

 private:
  double Earned(const Demand& demand) const;

  const Rule rule_;
  const double ratio_;
  const uint64_t local_steps_;
  double credit_up_ = 0;
  double credit_down_ = 0;
};

}  // namespace gradwire::client
