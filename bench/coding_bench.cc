// Prints as JSON the seconds that both codings take for the encoded tensors in a file, each of
// which comes after its length as four bytes. It times the payload alone, without selecting or
// expanding.
#include <algorithm>
#include <iostream>
#include <map>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_join.h"
#include "common/base/bytes.h"
#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/codec/payload.h"
#include "common/compression/encoded_tensor.h"

namespace gradwire {
namespace {

void Measure(const std::string& path) {
  const std::string file = ReadFile(path, UINT32_MAX).value();
  Layout layout;
  std::vector<CompressedTensor> tensors;
  for (ByteReader in(file); !in.rest().empty();) {
    DecodedTensor decoded = DecodeTensor(in.Take(in.Fixed<uint32_t>().value()).value()).value();
    layout.push_back(decoded.spec);
    tensors.push_back(std::move(decoded.tensor));
  }
  constexpr size_t kRepeats = 7;
  std::map<std::string, std::vector<double>> times;
  for (size_t repeat = 0; repeat < kRepeats; ++repeat) {
    for (const std::string coding : {"golomb", "context"}) {
      absl::Time start = SteadyNow();
      const std::string payload =
          coding == "golomb" ? EncodePayload(tensors) : EncodeWithContexts(tensors, layout);
      times[coding + "_encode"].push_back(SecondsSince(start));
      start = SteadyNow();
      CHECK_OK(DecodePayload(payload, layout));
      times[coding + "_decode"].push_back(SecondsSince(start));
    }
  }
  const auto median = [](std::string* out, auto named) {
    std::ranges::sort(named.second);
    absl::StrAppend(out, "\"", named.first, "\": ", named.second[kRepeats / 2]);
  };
  std::cout << "{" << absl::StrJoin(times, ", ", median) << "}\n";
}

}  // namespace
}  // namespace gradwire

int main(int argc, char** argv) {
  CHECK_EQ(argc, 2) << "usage: coding_bench FILE";
  gradwire::Measure(argv[1]);
}
