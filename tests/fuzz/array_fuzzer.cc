// IDX and .npy files, plain or gzipped. The seeds decide which of them a run explores.
#include <vector>

#include "absl/log/check.h"
#include "worker/app/data/array.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto array =
      gradwire::app::ParseArray({reinterpret_cast<const char*>(data), size}, 1 << 16);
  if (!array.ok()) return 0;
  size_t count = 1;
  for (int64_t extent : array->shape) count *= static_cast<size_t>(extent);
  CHECK_EQ(count, array->size());
  std::vector<float> values(count);
  array->Read(0, values);
  return 0;
}
