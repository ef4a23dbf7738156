// The flag --split, for the commands that read a data set.
#pragma once

#include <string>

#include "CLI/CLI.hpp"
#include "worker/app/data/split.h"

namespace gradwire::app {

// Requires a `usual` that parses.
inline void AddSplitFlag(CLI::App& command, Split& split, const std::string& usual) {
  split = ParseSplit(usual).value();
  command
      .add_option_function<std::string>(
          "--split", [&split](const std::string& text) { split = ParseSplit(text).value(); },
          "How workers that hold the same examples divide them: iid, by-class, dirichlet:ALPHA, "
          "classes:K or none")
      ->check(
          [](const std::string& text) { return std::string(ParseSplit(text).status().message()); })
      ->default_str(usual);
}

}  // namespace gradwire::app
