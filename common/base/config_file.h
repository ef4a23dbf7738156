// The --config file of every program.
#pragma once

#include "CLI/CLI.hpp"

namespace gradwire {

// CLI11's own reader takes much that is not TOML, and skips what it cannot place.
class TomlConfig : public CLI::ConfigBase {
 public:
  // Throws CLI::ConfigError, which names the line.
  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override;
};

}  // namespace gradwire
