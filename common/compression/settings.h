// The settings of a Compressor, listed once for all that checks, prints or converts them.
#pragma once

#include <span>
#include <string_view>

#include "gradwire/compression.h"

namespace gradwire {

struct Setting {
  std::string_view name;  // Also in spec.proto and in Python.
  double (*get)(const Compressor&);
  void (*set)(Compressor&, double);
  bool (*valid)(double);
  std::string_view range;  // What `valid` asks, to follow "NAME must".
};

std::span<const Setting> CompressorSettings();

}  // namespace gradwire
