#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "gradwire/topology.h"

namespace gradwire::topology {
namespace {

// Spreadsheets write UTF-16. Only ASCII matters here, so any other character becomes a '?'.
std::string WithoutEncodingMarks(std::string_view text) {
  const bool little_endian = absl::ConsumePrefix(&text, "\xFF\xFE");
  if (!little_endian && !absl::ConsumePrefix(&text, "\xFE\xFF")) {
    return absl::StrReplaceAll(text, {{"\xEF\xBB\xBF", ""}, {"\xC2\xA0", " "}});
  }
  std::string narrow;
  for (size_t i = 0; i + 1 < text.size(); i += 2) {
    const char high = text[i + (little_endian ? 1 : 0)];
    narrow.push_back(high == 0 ? text[i + (little_endian ? 0 : 1)] : '?');
  }
  return narrow;
}

// Empty for a line with nothing but separators or a comment.
std::vector<std::string> CellsOf(std::string_view line) {
  line = absl::StripAsciiWhitespace(line.substr(0, line.find('#')));
  // Where something else separates the cells, a comma within one is a decimal mark.
  const bool decimal_comma = absl::StrContains(line, ';') ||
                             (absl::StrContains(line, '\t') && !absl::StrContains(line, ",\t"));
  const std::string plain = absl::StrReplaceAll(
      line, {{"\"", ""}, {";", ","}, {"|", ","}, {",", decimal_comma ? "." : ","}});
  std::vector<std::string> cells;
  for (std::string_view part : absl::StrSplit(plain, ',')) {
    const std::vector<std::string> words =
        absl::StrSplit(part, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    if (words.empty()) cells.emplace_back();
    cells.insert(cells.end(), words.begin(), words.end());
  }
  while (!cells.empty() && cells.back().empty()) cells.pop_back();
  return cells;
}

bool IsHeader(std::span<const std::string> cells) {
  double unused = 0;
  return std::ranges::none_of(cells,
                              [&](const auto& cell) { return absl::SimpleAtod(cell, &unused); });
}

// A header with the columns in another order would otherwise reverse or garble every edge.
absl::Status CheckHeader(std::span<const std::string> cells) {
  for (std::string_view name : {"receiver", "target", "to", "dst", "destination", "weight"}) {
    if (absl::EqualsIgnoreCase(cells[0], name)) {
      return Invalid("the columns must be in the order sender, receiver, weight");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<int> RankIn(const std::string& cell, int size) {
  double rank = 0;
  if (absl::SimpleAtod(cell, &rank) && rank >= 0 && rank < size && rank == std::floor(rank)) {
    return static_cast<int>(rank);
  }
  return Invalid(Quote(cell), " is not a rank from 0 to ", size - 1);
}

absl::StatusOr<Edge> EdgeIn(std::span<const std::string> cells, int size) {
  if (cells.size() != 2 && cells.size() != 3) {
    return Invalid("expected a sender, a receiver and perhaps a weight, but found ", cells.size(),
                   cells.size() == 1 ? " value" : " values");
  }
  Edge edge;
  ABSL_ASSIGN_OR_RETURN(edge.sender, RankIn(cells[0], size));
  ABSL_ASSIGN_OR_RETURN(edge.receiver, RankIn(cells[1], size));
  if (cells.size() == 3 && !(absl::SimpleAtod(cells[2], &edge.weight.emplace()) &&
                             *edge.weight >= 0 && *edge.weight <= 1)) {
    return Invalid(Quote(cells[2]), " is not a weight from 0 to 1");
  }
  return edge;
}

}  // namespace

absl::StatusOr<Graph> ParseEdgeList(std::string_view text, std::optional<int> size,
                                    bool undirected) {
  const std::string plain =
      absl::StrReplaceAll(WithoutEncodingMarks(text), {{"\r\n", "\n"}, {"\r", "\n"}});
  std::vector<Edge> edges;
  int highest = 0;
  size_t line_number = 0;
  for (std::string_view line : absl::StrSplit(plain, '\n')) {
    const std::string where = absl::StrCat("line ", ++line_number);
    const std::vector<std::string> cells = CellsOf(line);
    if (cells.empty()) continue;
    if (edges.empty() && IsHeader(cells)) {
      ABSL_RETURN_IF_ERROR(InContext(where, CheckHeader(cells)));
      continue;
    }
    ABSL_ASSIGN_OR_RETURN(const Edge edge,
                          InContext(where, EdgeIn(cells, size.value_or(kMaxRanks))));
    if (!edges.empty() && edge.weight.has_value() != edges[0].weight.has_value()) {
      return Invalid(where, ": give all edges a weight, or none");
    }
    if (edges.size() >= 2 * kMaxRanks * kMaxRanks) return Invalid(where, ": too many edges");
    edges.push_back(edge);
    if (undirected) edges.push_back({edge.receiver, edge.sender, edge.weight});
    highest = std::max({highest, edge.sender, edge.receiver});
  }
  if (edges.empty() && size != 1) return Invalid("there are no edges");
  return Graph::FromEdges(size.value_or(highest + 1), edges);
}

absl::StatusOr<Graph> ReadEdgeList(const std::string& path, std::optional<int> size,
                                   bool undirected) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, 64 << 20));
  return InContext(Quote(path), ParseEdgeList(text, size, undirected));
}

}  // namespace gradwire::topology
