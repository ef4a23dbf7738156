#include "server/web/site_rows.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

#include "absl/strings/str_format.h"
#include "server/metrics/site_table.h"
#include "server/web/html.h"
#include "server/web/plot.h"

namespace gradwire::server {
namespace {

constexpr size_t kSitesShown = 8;
constexpr size_t kMostSitesListed = 256;

std::string TimeText(double seconds) {
  return seconds >= 1 ? absl::StrFormat("%.1f s", seconds)
                      : absl::StrFormat("%.3g ms", 1e3 * seconds);
}

// The page's content policy allows no inline style, so the bar is a drawing.
std::string TimeBar(const v1::SiteInfo& site) {
  const std::array<std::pair<const char*, double>, 4> parts = {
      {{"computing", site.compute_seconds()},
       {"coding", site.codec_seconds()},
       {"link", site.link_seconds()},
       {"waiting", site.wait_seconds() - site.link_seconds()}}};
  const double total = double{site.compute_seconds()} + site.codec_seconds() + site.wait_seconds();
  if (!(total > 0)) return "";
  std::string bars;
  std::string words;
  double begin = 0;
  for (const auto& [name, seconds] : parts) {
    absl::StrAppendFormat(&bars, "<rect class='%s' x='%.1f' width='%.1f' height='1'/>", name,
                          100 * begin / total, 100 * seconds / total);
    absl::StrAppend(&words, words.empty() ? "" : ", ", name, " ", TimeText(seconds));
    begin += seconds;
  }
  return absl::StrCat("<svg role='img' viewBox='0 0 100 1' preserveAspectRatio='none'><title>",
                      words, "</title>", bars, "</svg>");
}

std::string SiteRow(const v1::SiteInfo& site, bool more) {
  std::string facts;
  const auto add = [&](bool known, const auto&... words) {
    if (known) absl::StrAppend(&facts, "<span>", words..., "</span> ");
  };
  add(site.steps_per_second() > 0, absl::StrFormat("%.3g", site.steps_per_second()), " steps/s");
  add(site.steps_per_second() > 0,
      absl::StrFormat("%.2g", std::min(99.0F, 100 * site.work_share())), "% of the work");
  add(site.objective_share() > 0, absl::StrFormat("%.3g", 100 * site.objective_share()),
      "% of the objective");
  add(site.link_bits_per_second() > 0, WithPrefix(site.link_bits_per_second()), "bit/s");
  add(site.round_trip_seconds() > 0, TimeText(site.round_trip_seconds()), " round trip");
  add(true, site.staleness_rounds(), site.staleness_rounds() == 1 ? " round" : " rounds", " stale");
  add(true, site.missed_pushes(), " missed");
  add(true, site.clipped_pushes(), " clipped");
  const std::string trouble = site.set_aside()            ? "set aside"
                              : site.presence() != "live" ? site.presence()
                                                          : "";
  return absl::StrCat("<div class='site", more ? " more" : "", "'><p><b>", site.rank(), " <bdi>",
                      Escaped(site.name()), "</bdi></b> <em>", trouble, "</em></p>", TimeBar(site),
                      "<small>", facts, "</small></div>");
}

}  // namespace

std::string SiteRows(const v1::JobInfo& info) {
  std::vector<const v1::SiteInfo*> sites;
  for (const v1::SiteInfo& site : info.sites()) sites.push_back(&site);
  if (sites.size() > kSitesShown) {
    std::ranges::stable_sort(sites, std::greater(), [](const v1::SiteInfo* site) {
      const bool gone = site->presence() == "silent" || site->presence() == "left";
      return std::tuple(site->set_aside(), site->presence() == "live" ? OwnSeconds(*site) : 0,
                        gone);
    });
  }
  std::string html =
      absl::StrCat("<p>", Escaped(info.slowest()),
                   "</p><p class='key'>A step's time: <span class='computing'>computing</span> "
                   "<span class='coding'>coding</span> <span class='link'>its link</span> <span "
                   "class='waiting'>waiting for others</span></p>");
  for (size_t i = 0; i < std::min(sites.size(), kMostSitesListed); ++i)
    html += SiteRow(*sites[i], i >= kSitesShown);
  if (sites.size() > kSitesShown) {
    absl::StrAppend(&html, "<p><label for='all'>Show or hide ",
                    std::min(sites.size(), kMostSitesListed) - kSitesShown, " faster sites</label>",
                    sites.size() > kMostSitesListed ? "; gradwire-jobs show has the rest" : "",
                    "</p>");
  }
  return html;
}

}  // namespace gradwire::server
