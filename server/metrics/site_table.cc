#include "server/metrics/site_table.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"

namespace gradwire::server {
namespace {

double Fading(absl::Time since, absl::Time now) {
  return since < now ? std::exp(-absl::FDivDuration(now - since, absl::Seconds(30))) : 1;
}

std::string DescribeSlowest(const v1::JobInfo& info) {
  std::vector<const v1::SiteInfo*> working;
  for (const v1::SiteInfo& site : info.sites()) {
    if (site.presence() == "live" && site.steps_per_second() > 0) working.push_back(&site);
  }
  if (working.size() < 2) return "";
  std::ranges::sort(working, {}, [](const v1::SiteInfo* site) { return OwnSeconds(*site); });
  const v1::SiteInfo& slowest = *working.back();
  const v1::SiteInfo& usual = *working[(working.size() - 1) / 2];
  const double times = OwnSeconds(slowest) / OwnSeconds(usual);
  if (!(times >= 1.25)) return "No site is markedly slower than the others.";
  const std::array<std::pair<float, const char*>, 3> excess = {
      {{slowest.compute_seconds() - usual.compute_seconds(), "computing"},
       {slowest.codec_seconds() - usual.codec_seconds(), "coding"},
       {slowest.link_seconds() - usual.link_seconds(), "its link"}}};
  return absl::StrFormat(
      "Rank %d%s is the slowest: a step takes it %.1f times as long as the median site, mostly "
      "because of %s.",
      slowest.rank(), slowest.name().empty() ? "" : " (" + slowest.name() + ")", times,
      std::ranges::max(excess, {}, [](const auto& part) { return part.first; }).second);
}

}  // namespace

double OwnSeconds(const v1::SiteInfo& site) {
  return double{site.compute_seconds()} + site.codec_seconds() + site.link_seconds();
}

void SiteTable::SetName(uint32_t rank, std::string name) {
  const absl::MutexLock lock(mutex_);
  sites_[rank].name = std::move(name);
}

void SiteTable::AddReport(uint32_t rank, const v1::Report& report, absl::Time now) {
  const absl::MutexLock lock(mutex_);
  Site& site = sites_[rank];
  if (report.link_bits_per_second() > 0) site.link_bits_per_second = report.link_bits_per_second();
  if (report.round_trip_seconds() > 0) site.round_trip_seconds = report.round_trip_seconds();
  // A DDP hook, and a worker of release 8e4869e, report only rounds.
  const uint64_t steps = report.optimizer_steps() > 0 ? report.optimizer_steps() : report.steps();
  if (steps == 0 && report.compute_seconds() == 0 && report.wait_seconds() == 0) return;
  const double kept = Fading(std::exchange(site.reported, now), now);
  const Recent& old = site.recent;
  site.recent = {kept * old.steps + static_cast<double>(steps),
                 kept * old.compute_seconds + report.compute_seconds(),
                 kept * old.codec_seconds + report.codec_seconds(),
                 kept * old.wait_seconds + report.wait_seconds(),
                 kept * old.link_seconds + report.link_seconds()};
  last_report_ = now;
}

void SiteTable::NoteRound() {
  const absl::MutexLock lock(mutex_);
  ++rounds_;
}

void SiteTable::SetShares(std::map<uint32_t, double> shares) {
  const absl::MutexLock lock(mutex_);
  shares_ = std::move(shares);
}

void SiteTable::NotePush(uint32_t rank) {
  const absl::MutexLock lock(mutex_);
  sites_[rank].last_round = rounds_;
}

void SiteTable::NoteLatePush(uint32_t rank) {
  const absl::MutexLock lock(mutex_);
  ++sites_[rank].late_pushes;
}

void SiteTable::SetGuardRecord(uint32_t rank, const std::string& exchange,
                               const stored::v1::GuardRecord& record) {
  const absl::MutexLock lock(mutex_);
  sites_[rank].guarded[exchange] = {record.clipped_pushes(), record.set_aside()};
}

void SiteTable::Forget(uint32_t rank) {
  const absl::MutexLock lock(mutex_);
  sites_.erase(rank);
}

size_t SiteTable::CountSetAside() const {
  const absl::ReaderMutexLock lock(mutex_);
  return static_cast<size_t>(std::ranges::count_if(sites_, [](const auto& site) {
    return std::ranges::any_of(site.second.guarded,
                               [](const auto& of) { return of.second.set_aside; });
  }));
}

std::vector<std::string> SiteTable::SetAsideBy(uint32_t rank) const {
  const absl::ReaderMutexLock lock(mutex_);
  std::vector<std::string> exchanges;
  if (const auto site = sites_.find(rank); site != sites_.end()) {
    for (const auto& [exchange, guarded] : site->second.guarded) {
      if (guarded.set_aside) exchanges.push_back(exchange);
    }
  }
  return exchanges;
}

void SiteTable::Describe(v1::JobInfo& info) const {
  const absl::ReaderMutexLock lock(mutex_);
  const auto work = [now = last_report_](const Site& site) {
    return site.recent.steps * Fading(site.reported, now);
  };
  double all_work = 0;
  for (const auto& [rank, site] : sites_) all_work += work(site);
  for (v1::SiteInfo& out : *info.mutable_sites()) {
    if (const auto share = shares_.find(out.rank()); share != shares_.end())
      out.set_objective_share(static_cast<float>(share->second));
    const auto found = sites_.find(out.rank());
    out.set_staleness_rounds(rounds_ - (found != sites_.end() ? found->second.last_round : 0));
    if (found == sites_.end()) continue;
    const Site& site = found->second;
    if (out.name().empty()) out.set_name(site.name);
    out.set_link_bits_per_second(site.link_bits_per_second);
    out.set_round_trip_seconds(site.round_trip_seconds);
    out.set_missed_pushes(site.late_pushes);
    for (const auto& [exchange, guarded] : site.guarded) {
      out.set_clipped_pushes(out.clipped_pushes() + guarded.clipped_pushes);
      out.set_set_aside(out.set_aside() || guarded.set_aside);
    }
    const Recent& recent = site.recent;
    const double seconds = recent.compute_seconds + recent.codec_seconds + recent.wait_seconds;
    if (!(recent.steps > 0 && seconds > 0)) continue;
    const auto in_step = [&](double total) { return static_cast<float>(total / recent.steps); };
    out.set_steps_per_second(1 / in_step(seconds));
    out.set_work_share(static_cast<float>(work(site) / all_work));
    out.set_compute_seconds(in_step(recent.compute_seconds));
    out.set_codec_seconds(in_step(recent.codec_seconds));
    out.set_wait_seconds(in_step(recent.wait_seconds));
    // Rounds that run behind training keep a worker waiting for less than they take.
    out.set_link_seconds(in_step(std::min(recent.link_seconds, recent.wait_seconds)));
  }
  info.set_slowest(DescribeSlowest(info));
}

}  // namespace gradwire::server
