#pragma once

#include <optional>
#include <string>

#include "CLI/CLI.hpp"

namespace gradwire::app {

inline void AddResumeFlag(CLI::App& command, std::optional<bool>& resume) {
  command
      .add_option_function<std::string>(
          "--resume", [&resume](const std::string& answer) { resume = answer == "yes"; },
          "yes goes on with the job's latest run, and no begins a new one; by default the data and "
          "the settings decide")
      ->check(CLI::IsMember({"yes", "no"}))
      ->group("Job");
}

}  // namespace gradwire::app
