#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "common/topology/edge_columns.h"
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
  const std::string plain = absl::StrReplaceAll(line, {{"\"", ""},
                                                       {"{'weight':", ""},
                                                       {"{}", ""},
                                                       {"}", ""},
                                                       {"->", " "},
                                                       {";", ","},
                                                       {"|", ","},
                                                       {",", decimal_comma ? "." : ","}});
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

// A title or a header, and not an edge with a slip in it.
bool IsText(std::span<const std::string> cells) {
  double unused = 0;
  const auto number = [&](const auto& cell) { return absl::SimpleAtod(cell, &unused); };
  const auto word = [&](const auto& cell) { return !cell.empty() && !number(cell); };
  return !number(cells[0]) &&
         std::ranges::count_if(cells, word) >=
             std::ranges::count_if(cells, number) + (cells.size() == 2 ? 1 : 0) &&
         std::ranges::any_of(cells, word);
}

bool GoesBothWays(std::span<const Edge> edges) {
  std::set<std::tuple<int, int, std::optional<double>>> all;
  for (const Edge& edge : edges) all.emplace(edge.sender, edge.receiver, edge.weight);
  return std::ranges::all_of(edges, [&](const Edge& edge) {
    return all.contains({edge.receiver, edge.sender, edge.weight});
  });
}

// The lines above the first edge, of which the last may name the columns.
class Preamble {
 public:
  void Add(std::string_view line, size_t number) {
    const bool commented = absl::StripLeadingAsciiWhitespace(line).starts_with('#');
    const Header header = ReadHeader(absl::StrReplaceAll(
        commented ? line.substr(line.find('#') + 1) : line.substr(0, line.find('#')),
        {{"\"", ""}}));
    // numpy.savetxt writes its header as a comment, but no comment replaces a real header.
    if (commented && header_.columns && !commented_) return;
    if (header.columns || (!commented && header.names > 1 && !header_.columns)) {
      header_ = header;
      commented_ = commented;
      only_spaces_ = line.find_first_of(",;|\t") == std::string_view::npos;
      line_ = number;
    }
  }

  // Puts the cells of an edge in the order sender, receiver, weight.
  absl::Status Arrange(std::vector<std::string>& cells) const {
    if (!header_.columns) return absl::OkStatus();
    const EdgeColumns& columns = *header_.columns;
    if (cells.size() != columns.count) {
      // A comment such as "weight from i to j" is a sentence, and no header.
      if (commented_ && only_spaces_ && columns.count > 3) return absl::OkStatus();
      if (columns.sender == 0 && columns.receiver == 1 &&
          (commented_ || cells.size() < columns.count))
        return absl::OkStatus();
      return Invalid("it has ", cells.size(), " values, and line ", line_, " names ", columns.count,
                     " columns");
    }
    std::vector<std::string> arranged = {cells[columns.sender], cells[columns.receiver]};
    if (columns.weight) arranged.push_back(cells[*columns.weight]);
    cells = std::move(arranged);
    return absl::OkStatus();
  }

  // Names that we do not know might put the receiver first.
  absl::Status CheckDirection(std::span<const Edge> edges, std::string_view first_edge,
                              size_t its_line) const {
    const bool title = only_spaces_ && (line_ + 1 < its_line || first_edge.find_first_of(",;|\t") !=
                                                                    std::string_view::npos);
    if (header_.columns || title || header_.names != CellsOf(first_edge).size() ||
        GoesBothWays(edges))
      return absl::OkStatus();
    return Invalid("line ", line_,
                   ": name the columns sender, receiver and weight; or, if they are in that order, "
                   "start the line with #");
  }

 private:
  Header header_;
  bool commented_ = false;
  bool only_spaces_ = false;
  size_t line_ = 0;
};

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
  int lowest = kMaxRanks;
  size_t line_number = 0;
  Preamble preamble;
  std::pair<std::string_view, size_t> first_edge;
  for (std::string_view line : absl::StrSplit(plain, '\n')) {
    const std::string where = absl::StrCat("line ", ++line_number);
    std::vector<std::string> cells = CellsOf(line);
    if (edges.empty() && (cells.empty() || IsText(cells))) {
      preamble.Add(line, line_number);
      continue;
    }
    if (cells.empty()) continue;
    if (edges.empty()) first_edge = {line, line_number};
    ABSL_RETURN_IF_ERROR(InContext(where, preamble.Arrange(cells)));
    ABSL_ASSIGN_OR_RETURN(const Edge edge,
                          InContext(where, EdgeIn(cells, size.value_or(kMaxRanks))));
    if (!edges.empty() && edge.weight.has_value() != edges[0].weight.has_value()) {
      return Invalid(where, ": give all edges a weight, or none");
    }
    if (edges.size() >= 2 * kMaxRanks * kMaxRanks) return Invalid(where, ": too many edges");
    edges.push_back(edge);
    if (undirected) edges.push_back({edge.receiver, edge.sender, edge.weight});
    highest = std::max({highest, edge.sender, edge.receiver});
    lowest = std::min({lowest, edge.sender, edge.receiver});
  }
  if (edges.empty() && size != 1) return Invalid("there are no edges");
  if (!edges.empty() && lowest > 0) return Invalid("no edge has rank 0; ranks count from 0");
  ABSL_RETURN_IF_ERROR(preamble.CheckDirection(edges, first_edge.first, first_edge.second));
  return Graph::FromEdges(size.value_or(highest + 1), edges);
}

absl::StatusOr<Graph> ReadEdgeList(const std::string& path, std::optional<int> size,
                                   bool undirected) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, 64 << 20));
  return InContext(Quote(path), ParseEdgeList(text, size, undirected));
}

}  // namespace gradwire::topology
