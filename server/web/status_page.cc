#include "server/web/status_page.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/clock.h"
#include "common/base/sha256.h"
#include "server/web/html.h"
#include "server/web/plot.h"
#include "server/web/site_rows.h"

namespace gradwire::server {
namespace {

// These keep the page small on a server with many jobs or ranks.
constexpr size_t kMostJobsInFull = 20;
constexpr uint32_t kMostRanksShown = 32;

constexpr std::string_view kStyle = R"css(
:root{color-scheme:light dark;--line:#8884;--wire:#1a7fd4;--dense:#c9761b;--live:#23934d}
body{font:16px/1.45 system-ui,sans-serif;max-width:52rem;margin:0 auto;padding:.5rem 1rem}
header{display:flex;gap:1rem;align-items:baseline}h1{font-size:1.4rem;margin:.5rem auto .5rem 0}
section{border:1px solid var(--line);border-radius:.5rem;padding:.75rem 1rem;margin-bottom:1rem}
h2{font-size:1.15rem;margin:0}h2,p{overflow-wrap:anywhere}p{margin:.3rem 0}
ul{display:flex;flex-wrap:wrap;gap:.3rem;list-style:none;padding:0;margin:.5rem 0}
li{border:1px dashed gray;border-radius:.3rem;padding:0 .45rem;color:gray}
li.live{border:1px solid var(--live);color:inherit}li.awaited{background:#f0b42944}
.plots{display:grid;grid-template-columns:repeat(auto-fit,minmax(15rem,1fr));gap:0 1.5rem}
figure{margin:.5rem 0 0;max-width:26rem}figcaption{font-size:.9rem}
text{font-size:12px;fill:gray}.grid{stroke:var(--line)}
polyline{fill:none;stroke:currentColor;stroke-width:2;stroke-linejoin:round}
.wire{color:var(--wire)}.dense{color:var(--dense)}#stale{color:#d33}
.site{display:grid;grid-template-columns:minmax(0,1fr) minmax(0,1fr);gap:0 .75rem;align-items:center}
.site{border-top:1px solid var(--line);padding:.3rem 0}.site p{margin:0}.site svg{width:100%;height:.7rem}
.site small{grid-column:1/-1}.site span{white-space:nowrap;margin-right:.7rem}em{color:#d33}
.computing{--part:var(--wire)}.coding{--part:var(--live)}.link{--part:var(--dense)}.waiting{--part:#8885}
rect[class]{fill:var(--part)}.key{font-size:.85rem}.key span{white-space:nowrap;margin-left:.4rem}
.key span::before{content:"";display:inline-block;width:.7em;height:.7em;margin-right:.3em;background:var(--part)}
body:has(#all:not(:checked)) .more{display:none}main label{cursor:pointer;text-decoration:underline}
)css";

constexpr std::string_view kScript = R"js(
async function refresh() {
  let stale = false;
  try {
    if (!document.hidden && getSelection().isCollapsed) {
      const response = await fetch(location.origin + location.pathname, {signal: AbortSignal.timeout(5000)});
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      document.querySelector("main").replaceChildren(...page.querySelector("main").children);
    }
  } catch {
    stale = true;
  }
  document.getElementById("stale").hidden = !stale;
  setTimeout(refresh, 1000);
}
setTimeout(refresh, 1000);
)js";

std::string PolicyHash(std::string_view source) {
  const Sha256Digest digest = Sha256(std::array{source});
  return absl::StrCat("'sha256-", absl::Base64Escape(std::string(digest.begin(), digest.end())),
                      "'");
}

std::string RankChips(const v1::JobInfo& info) {
  const std::set<uint32_t> awaited = AwaitedRanks(info);
  const auto ranks = static_cast<uint32_t>(info.sites_size());
  std::string html = "<ul aria-label='Ranks'>";
  for (const v1::SiteInfo& site : info.sites() | std::views::take(kMostRanksShown)) {
    const uint32_t rank = site.rank();
    const char* presence = std::ranges::binary_search(info.live_ranks(), rank) ? "live" : "absent";
    const char* wait = awaited.contains(rank) ? " awaited" : "";
    absl::StrAppend(&html, "<li class='", presence, wait, "' title='", presence, wait, "'>", rank,
                    "</li>");
  }
  if (ranks > kMostRanksShown)
    absl::StrAppend(&html, "<li>", ranks - kMostRanksShown, " more</li>");
  return html + "</ul>";
}

std::string ServiceLines(const v1::JobInfo& info) {
  std::string html;
  for (const v1::ExchangeInfo& exchange : info.exchanges()) {
    absl::StrAppend(&html, "<p>", Escaped(exchange.name()), ": round ", exchange.version(),
                    exchange.has_disagreement()
                        ? absl::StrFormat(", disagreement %.2f", exchange.disagreement())
                        : "",
                    exchange.awaited().empty() ? "" : ", awaiting ", Escaped(exchange.awaited()),
                    "</p>");
  }
  for (const v1::TableInfo& table : info.tables()) {
    absl::StrAppend(&html, "<p>table ", Escaped(table.name()), ": ", table.items(), " items, ",
                    WithPrefix(static_cast<double>(table.bytes())), "B</p>");
  }
  for (const v1::PublicationInfo& publication : info.publications()) {
    absl::StrAppend(&html, "<p>published ", Escaped(publication.name()), ": version ",
                    publication.version(), ", ", publication.followers(), " following</p>");
  }
  for (const v1::MeetingInfo& meeting : info.meetings()) {
    absl::StrAppend(&html, "<p>", Escaped(meeting.topic()), ": awaiting rank ",
                    absl::StrJoin(meeting.awaited_ranks(), ", rank "), "</p>");
  }
  if (info.has_topology()) {
    const auto& addresses = info.topology().addresses();
    absl::StrAppend(&html, "<p>neighbour averaging: ", std::ranges::count(addresses, ""), " of ",
                    addresses.size(), " workers receive through the server</p>");
  }
  return html;
}

std::string Figure(const std::string& caption, const std::string& svg) {
  return svg.empty()
             ? svg
             : absl::StrCat("<figure><figcaption>", caption, "</figcaption>", svg, "</figure>");
}

std::string Plots(const Job& job) {
  std::array<Line, 1> loss = {{{"wire", {}}}};
  std::array<Line, 2> bits = {{{"dense", {}}, {"wire", {}}}};
  std::vector<History::Point> points = job.history().points();
  const History::Point now = job.Now();
  for (const History::Point& point : points) {
    loss[0].points.emplace_back(point.seconds, point.loss);
    bits[0].points.emplace_back(point.seconds, point.dense_bits);
    bits[1].points.emplace_back(point.seconds, point.wire_bits);
  }
  std::string learning = absl::StrFormat("Loss %.3g", now.loss);
  if (const auto accuracy = job.reports().Mean(v1::MEASURE_ACCURACY)) {
    absl::StrAppendFormat(&learning, ", accuracy %.3f", *accuracy);
  }
  if (const auto reward = job.reports().Mean(v1::MEASURE_REWARD)) {
    absl::StrAppendFormat(&learning, ", reward %.3g", *reward);
  }
  const std::string traffic = absl::StrFormat(
      "<b class='wire'>%sbit</b> of updates, <b class='dense'>%sbit</b> as float32: %.4g×",
      WithPrefix(now.wire_bits), WithPrefix(now.dense_bits), now.dense_bits / now.wire_bits);
  return absl::StrCat("<div class='plots'>", Figure(learning, PlotLines(loss, Scale::kLinear)),
                      Figure(traffic, PlotLines(bits, Scale::kLogarithmic)), "</div>");
}

std::string JobSections(std::span<const std::shared_ptr<Job>> jobs) {
  std::vector<std::pair<const Job*, v1::JobInfo>> described;
  for (const auto& job : jobs) described.emplace_back(job.get(), job->Describe(SteadyNow()));
  std::ranges::stable_partition(described,
                                [](const auto& job) { return job.second.live_ranks_size() > 0; });
  std::string html = jobs.empty() ? "<p>No jobs yet. One appears when a worker joins.</p>" : "";
  for (size_t place = 0; auto& [job, info] : described) {
    if (info.shard() > 0) {
      absl::StrAppend(&html, "\n<section><h2>", Escaped(info.name()),
                      "</h2><p>This server is a shard of the job. Its leader, ",
                      Escaped(info.shards(0)), ", shows its workers and rounds.</p></section>");
      continue;
    }
    const bool full = place++ < kMostJobsInFull;
    if (full) job->DescribeSites(SteadyNow(), info);
    absl::StrAppend(&html, "\n<section><h2>", Escaped(info.name()), "</h2><p>",
                    info.live_ranks_size(), " of ", info.policy().world_size(), " workers live</p>",
                    full ? RankChips(info) : "", ServiceLines(info),
                    full ? Plots(*job) + SiteRows(info) : "", "</section>");
  }
  return html;
}

}  // namespace

std::string RenderStatusPage(std::span<const std::shared_ptr<Job>> jobs) {
  return absl::StrCat(
      "<!doctype html><html lang='en'><meta charset='utf-8'><title>gradwire</title>"
      "<meta name='viewport' content='width=device-width,initial-scale=1'>"
      "<meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; "
      "connect-src 'self'; img-src data:; style-src ",
      PolicyHash(kStyle), "; script-src ", PolicyHash(kScript),
      "\"><link rel='icon' href='data:,'><style>", kStyle,
      "</style><header><h1>gradwire</h1><span id='stale' hidden>not answering</span>"
      "<label><input id='all' type='checkbox'> all sites</label><a "
      "href='metrics'>metrics</a></header><main>",
      JobSections(jobs), "\n</main><script>", kScript, "</script></html>\n");
}

}  // namespace gradwire::server
