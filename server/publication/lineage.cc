#include "server/publication/lineage.h"

#include <algorithm>
#include <cmath>

namespace gradwire::server {
namespace {

constexpr int kMaxRecentChecksums = 4096;

double SampleDistance(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += std::pow(double{a[i]} - double{b[i]}, 2);
  return std::sqrt(sum);
}

}  // namespace

// Samples are stored, so their positions never change.
std::vector<float> Lineage::Sample(std::string_view version) const {
  constexpr uint64_t kPrimeStride = 2'654'435'761;
  const size_t each = std::max<size_t>(16, 8192 / layout_.tensors().size());
  std::vector<float> sample;
  for (size_t i = 0; i < layout_.tensors().size(); ++i) {
    const experience::Array tensor = layout_.TensorIn(const_cast<char*>(version.data()), i);
    const std::optional<DType> dtype = AsFloatType(tensor.type);
    if (!dtype) continue;
    const TensorView values = View(tensor.bytes(), *dtype);
    for (size_t j = 0; j < std::min(each, values.size); ++j) {
      float value = 0;
      Convert(values.Slice(j * kPrimeStride % values.size, 1), MutableView(std::span(&value, 1)));
      sample.push_back(std::isfinite(value) ? value : 0);
    }
  }
  return sample;
}

void Lineage::Begin(const WholeVersion& first) {
  const std::vector<float> sample = Sample(first.bytes);
  record_.mutable_first_sample()->Assign(sample.begin(), sample.end());
  record_.set_first_checksum(first.checksum);
  record_.clear_checksums();
}

void Lineage::NoteFirstChecksum(uint32_t checksum) {
  if (!record_.has_first_checksum()) record_.set_first_checksum(checksum);
}

void Lineage::Extend(uint32_t checksum) {
  auto& checksums = *record_.mutable_checksums();
  if (checksums.size() >= kMaxRecentChecksums) checksums.erase(checksums.begin());
  checksums.Add(checksum);
}

bool Lineage::Continues(const WholeVersion& offered, const WholeVersion& newest) const {
  if (offered.checksum == newest.checksum) return true;
  if (IsFirst(offered.checksum) || IsFirst(newest.checksum)) return false;
  if (std::ranges::count(record_.checksums(), offered.checksum) > 0) return true;
  const std::vector<float> own = Sample(offered.bytes);
  const std::vector<float> last = Sample(newest.bytes);
  const std::span<const float> first = record_.first_sample();
  if (first.size() != own.size()) return true;

  // A checkpoint is nearer to the newest version than the first is. An early one, or one that is
  // ahead, has at least left the first in the same direction.
  const double learnt = SampleDistance(first, last);
  const double missing = SampleDistance(own, last);
  if (missing <= 0.9 * learnt) return true;
  const double moved = SampleDistance(first, own);
  if (moved == 0 || learnt == 0) return false;
  const double cosine =
      (moved * moved + learnt * learnt - missing * missing) / (2 * moved * learnt);
  // Fresh random weights reach 1/sqrt(2) once training has worn the first ones away, which one
  // step does not. A second step, at right angles to that one, reaches the same.
  return cosine > (record_.checksums_size() > 2 ? 0.75 : 0.55);
}

}  // namespace gradwire::server
