#include "common/base/config_file.h"

#include <algorithm>
#include <toml.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace gradwire {
namespace {

constexpr size_t kMaxBytes = 64 << 10;
// The parser calls itself for each level.
constexpr ptrdiff_t kMaxBrackets = 128;

[[noreturn]] void Reject(const toml::source_location& where, std::string_view cause) {
  throw CLI::ConfigError(absl::StrCat("--config, line ", where.first_line_number(), ": ", cause));
}

std::string AsFlagValue(const toml::value& value) {
  if (value.is_string()) return value.as_string();
  if (value.is_boolean()) return value.as_boolean() ? "true" : "false";
  if (value.is_integer()) return absl::StrCat(value.as_integer());
  if (value.is_floating()) return absl::StrFormat("%.17g", value.as_floating());
  Reject(value.location(), "a flag takes text, a number, true or false, or a list of those");
}

void AddItems(const toml::table& table, const std::vector<std::string>& parents,
              std::vector<CLI::ConfigItem>& items) {
  for (const auto& [key, value] : table) {
    CLI::ConfigItem item = {.parents = parents,
                            .name = absl::StrReplaceAll(absl::AsciiStrToLower(key), {{"_", "-"}})};
    if (value.is_table() && parents.size() < 2) {
      item.parents.push_back(item.name);
      AddItems(value.as_table(), item.parents, items);
      continue;
    }
    if (std::ranges::count(items, item.fullname(), &CLI::ConfigItem::fullname) > 0)
      Reject(value.location(), item.name + " is given twice");
    for (const toml::value& entry : value.is_array() ? value.as_array() : toml::array{value})
      item.inputs.push_back(AsFlagValue(entry));
    items.push_back(std::move(item));
  }
}

}  // namespace

std::vector<CLI::ConfigItem> TomlConfig::from_config(std::istream& input) const {
  std::string text(kMaxBytes + 1, '\0');
  text.resize(input.read(text.data(), std::ssize(text)).gcount());
  if (text.size() > kMaxBytes ||
      std::ranges::count_if(text, [](char c) { return c == '[' || c == '{'; }) > kMaxBrackets)
    throw CLI::ConfigError("--config takes up to 64 KiB, with up to 128 lists and tables");
  if (text.find('\0') != std::string::npos)
    throw CLI::ConfigError("--config must be saved as UTF-8");
  const auto parsed =
      toml::try_parse_str(absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}}));
  if (parsed.is_err()) {
    const toml::error_info& error = parsed.as_err().at(0);
    const std::string_view title = error.title();
    Reject(error.locations().empty() ? toml::source_location(toml::detail::region())
                                     : error.locations()[0].first,
           absl::StrCat("expected TOML, as in name = \"text\": ",
                        title.substr(title.starts_with("toml::") ? title.find(' ') + 1 : 0)));
  }
  std::vector<CLI::ConfigItem> flags;
  AddItems(parsed.as_ok().as_table(), {}, flags);
  return flags;
}

}  // namespace gradwire
