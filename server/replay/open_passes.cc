#include "server/replay/open_passes.h"

#include <algorithm>
#include <utility>

namespace gradwire::server {
namespace {

constexpr int kMaxOpenPasses = 256;

bool Awaits(const stored::v1::Pass& pass, const v1::BeginPass& request) {
  return pass.learners() == request.learners() &&
         std::ranges::find(pass.begun(), request.learner()) == pass.begun().end();
}

// Whether it waits for none but learners that have left.
bool AwaitsOnlyAbsent(const stored::v1::Pass& pass, const v1::BeginPass& request) {
  const auto missing = [&](uint32_t rank) { return std::ranges::count(pass.begun(), rank) == 0; };
  return pass.learners() == request.learners() &&
         std::cmp_equal(pass.begun_size() + std::ranges::count_if(request.absent(), missing),
                        pass.learners());
}

// Learners that have been started again never make the calls that their forerunners missed.
bool IsAbandoned(const stored::v1::Pass& pass, const v1::BeginPass& request, uint64_t first_id,
                 const IsReplaced& replaced) {
  const uint64_t end = pass.outcome().first_id() + pass.outcome().count();
  const bool emptied = pass.outcome().count() > 0 && end <= first_id;
  return (emptied && request.first() && Awaits(pass, request)) || AwaitsOnlyAbsent(pass, request) ||
         std::ranges::any_of(pass.processes(), replaced);
}

}  // namespace

void PreparePass(const OpenPasses& passes, uint64_t first_id, uint64_t next_id,
                 const IsReplaced& replaced, stored::v1::TableEntry& entry) {
  const v1::BeginPass& request = entry.change().begin_pass();
  v1::Changed& outcome = *entry.mutable_outcome();
  outcome.set_first_id(first_id);
  outcome.set_count(next_id - first_id);
  outcome.set_seed(request.seed());
  *outcome.mutable_absent() = request.absent();
  for (int place = passes.size() - 1; place >= 0; --place) {
    const stored::v1::Pass& pass = passes[place];
    if (IsAbandoned(pass, request, first_id, replaced)) {
      entry.add_abandoned_passes(static_cast<uint32_t>(place));
    } else if (Awaits(pass, request)) {
      outcome = pass.outcome();
    }
  }
}

void BeginPass(const stored::v1::TableEntry& entry, OpenPasses& passes) {
  const v1::BeginPass& request = entry.change().begin_pass();
  for (const uint32_t place : entry.abandoned_passes()) {
    if (std::cmp_less(place, passes.size())) passes.DeleteSubrange(static_cast<int>(place), 1);
  }
  const auto awaits = [&](const stored::v1::Pass& pass) { return Awaits(pass, request); };
  const auto place = static_cast<int>(std::ranges::find_if(passes, awaits) - passes.begin());
  if (place == passes.size()) {
    passes.Add()->set_learners(request.learners());
    *passes[place].mutable_outcome() = entry.outcome();
  }
  passes[place].add_begun(request.learner());
  if (request.has_process()) *passes[place].add_processes() = request.process();
  if (static_cast<uint32_t>(passes[place].begun_size()) == request.learners()) {
    passes.DeleteSubrange(place, 1);
  }
  if (passes.size() > kMaxOpenPasses) passes.DeleteSubrange(0, 1);
}

}  // namespace gradwire::server
