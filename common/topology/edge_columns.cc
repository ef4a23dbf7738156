#include "common/topology/edge_columns.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace gradwire::topology {
namespace {

enum class Meaning : uint8_t { kSender, kReceiver, kWeight, kRowNumber, kUnknown };

// "FromNodeId" and "from_node_id" both give " from node id ".
std::string WordsOf(std::string_view name) {
  std::string words = " ";
  for (size_t i = 0; i < name.size(); ++i) {
    if (i > 0 && absl::ascii_isupper(name[i]) && absl::ascii_islower(name[i - 1])) words += ' ';
    words += absl::ascii_isalnum(name[i]) ? absl::ascii_tolower(name[i]) : ' ';
  }
  return words + ' ';
}

Meaning MeaningOf(std::string_view name) {
  const std::string words = WordsOf(name);
  const auto has = [&](std::initializer_list<std::string> any) {
    return std::ranges::any_of(
        any, [&](const std::string& word) { return absl::StrContains(words, ' ' + word + ' '); });
  };
  const bool sends = has({"sender", "send", "source", "src", "from", "origin", "start"});
  const bool receives = has({"receiver", "recv", "recipient", "target", "tgt", "dst", "dest",
                             "destination", "to", "sink", "end"});
  if (has({"weight", "weights", "w", "value"})) return Meaning::kWeight;
  if (sends != receives) return sends ? Meaning::kSender : Meaning::kReceiver;
  const std::string_view bare = absl::StripAsciiWhitespace(words);
  const bool numbers = bare.empty() || bare == "id" || bare == "index" || bare == "row" ||
                       bare.starts_with("unnamed");
  return numbers && std::ranges::all_of(name, absl::ascii_isascii) ? Meaning::kRowNumber
                                                                   : Meaning::kUnknown;
}

// Such as "u" and "v", or "node1" and "node2".
bool CountUp(std::string_view first, std::string_view second) {
  return !first.empty() && absl::ascii_isalpha(first[0]) && first.size() == second.size() &&
         second.starts_with(first.substr(0, first.size() - 1)) && second.back() == first.back() + 1;
}

}  // namespace

Header ReadHeader(std::string_view line) {
  constexpr std::string_view kSeparators = ",;|\t";
  std::vector<std::string_view> names = absl::StrSplit(line, absl::ByAnyChar(kSeparators));
  if (names.size() == 1) names = absl::StrSplit(line, ' ', absl::SkipEmpty());
  for (std::string_view& name : names) name = absl::StripAsciiWhitespace(name);
  while (!names.empty() && names.back().empty()) names.pop_back();
  std::vector<Meaning> meanings(names.size());
  std::ranges::transform(names, meanings.begin(), MeaningOf);
  const auto count = [&](Meaning meaning) { return std::ranges::count(meanings, meaning); };
  const auto place = [&](Meaning meaning) {
    return static_cast<size_t>(std::ranges::find(meanings, meaning) - meanings.begin());
  };
  if (const size_t first = place(Meaning::kUnknown);
      count(Meaning::kSender) + count(Meaning::kReceiver) == 0 && first + 1 < names.size() &&
      CountUp(names[first], names[first + 1])) {
    meanings[first] = Meaning::kSender;
    meanings[first + 1] = Meaning::kReceiver;
  }
  // A third column is the weight, whatever its name.
  if (names.size() == 3 && count(Meaning::kUnknown) == 1 && count(Meaning::kRowNumber) == 0 &&
      place(Meaning::kUnknown) == 2)
    meanings[2] = Meaning::kWeight;
  if (count(Meaning::kSender) != 1 || count(Meaning::kReceiver) != 1 ||
      count(Meaning::kWeight) > 1 || (count(Meaning::kUnknown) > 0 && count(Meaning::kWeight) == 0))
    return {names.size()};
  EdgeColumns columns = {names.size(), place(Meaning::kSender), place(Meaning::kReceiver)};
  if (count(Meaning::kWeight) == 1) columns.weight = place(Meaning::kWeight);
  return {names.size(), columns};
}

}  // namespace gradwire::topology
