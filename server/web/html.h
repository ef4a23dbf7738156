#pragma once

#include <string>
#include <string_view>

#include "absl/strings/str_replace.h"

namespace gradwire::server {

// Users' text, for an element's content or a quoted attribute.
inline std::string Escaped(std::string_view text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

}  // namespace gradwire::server
