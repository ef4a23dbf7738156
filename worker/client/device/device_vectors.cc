#include "worker/client/device/device_vectors.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/round/candidates.h"
#include "common/round/weights.h"
#include "common/tensor/bit_kernels.h"

namespace gradwire::client {
namespace {

// A small dense tensor goes as a list too, so that it needs no operation of its own.
bool GoesAsList(const CompressedTensor& tensor) {
  return std::holds_alternative<SparseForm>(tensor.form) || tensor.size <= kBlockSize;
}

Tensor Scaled(const CompressedTensor& tensor, DType dtype, double factor) {
  Tensor values(tensor.size, dtype);
  factor == 1 ? Expand(tensor, values.mutable_view())
              : AddTo(tensor, factor, values.mutable_view());
  return values;
}

// Adds the tensor's entries, times `factor` and in that type, unless it has none.
void List(size_t place, const CompressedTensor& tensor, DType dtype, double factor,
          std::vector<Listed>& lists) {
  if (const auto* signs = std::get_if<SignForm>(&tensor.form))
    return List(place, {tensor.size, ToSparse(*signs)}, dtype, factor, lists);
  if (const auto* sparse = std::get_if<SparseForm>(&tensor.form)) {
    const CompressedTensor values = {sparse->values.size(),
                                     DenseForm{View(sparse->values), nullptr}};
    if (values.size > 0) lists.push_back({place, sparse->indices, Scaled(values, dtype, factor)});
  } else if (!tensor.absent() && tensor.size > 0) {
    lists.push_back({place, std::vector<uint32_t>(tensor.size), Scaled(tensor, dtype, factor)});
    std::iota(lists.back().indices.begin(), lists.back().indices.end(), 0);
  }
}

// The terms that these entries have in their tensor's HashOf.
uint32_t HashOfEntries(const Listed& list) {
  const size_t width = ByteWidth(list.values.view().dtype) / sizeof(uint32_t);
  const auto* words = static_cast<const uint32_t*>(list.values.view().data);
  uint32_t sum = 0;
  for (size_t i = 0; i < list.indices.size(); ++i) {
    for (size_t word = 0; word < width; ++word)
      sum += kernels::HashWord(words[i * width + word], list.indices[i] * width + word);
  }
  return sum;
}

}  // namespace

absl::Status DeviceVectors::Bind(std::span<const Slot> model) {
  if (model.size() == layout_.size()) return absl::OkStatus();
  return Invalid("there are ", model.size(), " tensors, expected ", layout_.size());
}

bool DeviceVectors::Has(size_t tensor, Vector vector) const {
  if (vector == Vector::kModel || vector == Vector::kAnchor || vector == Vector::kChange)
    return true;
  const auto written = written_.find(vector.name);
  return written != written_.end() && written->second[tensor];
}

void DeviceVectors::Create(Places places, Vector vector) {
  std::vector<size_t> lacking(places.begin(), places.end());
  std::erase_if(lacking, [&](size_t i) { return Has(i, vector); });
  for (const Pieces::Rows rows : link_.pieces().RowsOf(lacking)) {
    std::vector<bool>& written = written_.try_emplace(vector.name, layout_.size()).first->second;
    if (std::ranges::none_of(link_.pieces().all()[rows.piece].tensors,
                             [&](size_t i) { return written[i]; }))
      link_.Give(Operation::kCreate, rows, vector);
    for (const size_t i : link_.pieces().TensorsIn(rows)) written[i] = true;
  }
  link_.Flush();
}

void DeviceVectors::Clear(Places places, Vector vector) {
  std::vector<size_t> having(places.begin(), places.end());
  std::erase_if(having, [&](size_t i) { return !Has(i, vector); });
  for (const Pieces::Rows rows : link_.pieces().RowsOf(having)) {
    std::vector<bool>& written = written_.at(vector.name);
    for (const size_t i : link_.pieces().TensorsIn(rows)) written[i] = false;
    const bool needed = std::ranges::any_of(link_.pieces().all()[rows.piece].tensors,
                                            [&](size_t i) { return written[i]; });
    link_.Give(needed ? Operation::kZero : Operation::kDrop, rows, vector);
  }
  link_.Flush();
}

void DeviceVectors::Restore(Places places, Vector vector) {
  Create(places, vector);
  for (const Pieces::Rows rows : link_.pieces().RowsOf(places))
    link_.Give(Operation::kRestore, rows, vector);
  link_.Flush();
  if (vector == Vector::kPublished) std::ranges::fill(hashes_, std::nullopt);
}

void DeviceVectors::Write(Operation operation, Vector to, std::span<const CompressedTensor> tensors,
                          double factor) {
  const auto present = PlacesWhere(layout_, [&](size_t i) { return !tensors[i].absent(); });
  Create(present, to);
  std::vector<Listed> lists;
  std::vector<size_t> whole;
  for (const size_t i : present) {
    if (to == Vector::kPublished) hashes_[i].reset();
    // The zeros of a whole tensor would turn a weight of -0 into 0.
    if (GoesAsList(tensors[i]) || std::holds_alternative<SignForm>(tensors[i].form)) {
      List(i, tensors[i], link_.TypeOf(i, to), factor, lists);
    } else {
      whole.push_back(i);
    }
  }
  link_.GiveListed(operation, to, lists);
  link_.GiveWhole(operation, to, whole, [&](size_t i) {
    Tensor values = Scaled(tensors[i], link_.TypeOf(i, to), factor);
    if (to == Vector::kPublished && operation == Operation::kPut)
      hashes_[i] = HashOf(values.view());
    return values;
  });
  link_.Flush();
}

void DeviceVectors::Accumulate(Places places, Vector to, float decay, Term addend) {
  Create(places, to);
  Create(places, addend.vector);
  for (const Pieces::Rows rows : link_.pieces().RowsOf(places)) {
    Order& order = link_.Give(Operation::kAccumulate, rows, to);
    order.terms = {{addend.vector, static_cast<float>(addend.factor)}};
    order.decay = decay;
  }
  link_.Flush();
}

std::vector<CompressedTensor> DeviceVectors::Select(
    Places places, std::optional<Term> addend, const Compressor& compressor,
    absl::FunctionRef<RoundSettings(size_t tensor)> settings) {
  addend ? Accumulate(places, Vector::kResidual, 1, *addend) : Create(places, Vector::kResidual);
  std::vector<CompressedTensor> sent = Absent(layout_);
  const auto wanted = [&](size_t i) { return EntriesToKeep(sent[i].size, settings(i).density); };
  std::vector<size_t> asked(layout_.size());
  for (const size_t i : places) asked[i] = FirstAsk(wanted(i), link_.HoldersOf(i).size());
  for (std::vector<size_t> open(places.begin(), places.end()); !open.empty();) {
    std::vector<SparseForm> largest = link_.Largest(open, asked);
    std::erase_if(open, [&](size_t i) {
      const std::vector<size_t> holders = link_.HoldersOf(i);
      const auto holder_of = [&](uint32_t index) {
        const auto begin = [&](size_t process) { return link_.SpanOf(process, i).begin; };
        return static_cast<size_t>(std::ranges::upper_bound(holders, size_t{index}, {}, begin) -
                                   holders.begin());
      };
      if (!HoldLargest(largest[i], std::exchange(asked[i], wanted(i)), wanted(i), holder_of))
        return false;
      sent[i] = SelectAmong(std::move(largest[i]), sent[i].size, compressor, settings(i));
      return true;
    });
  }
  return sent;
}

void DeviceVectors::Copy(Places places, Vector to, Vector from) {
  std::vector<size_t> written;
  std::vector<size_t> unwritten;
  for (const size_t i : places) (Has(i, from) ? written : unwritten).push_back(i);
  if (to != Vector::kModel) Clear(unwritten, to);
  Create(written, to);
  for (const Pieces::Rows rows : link_.pieces().RowsOf(written))
    link_.Give(Operation::kCopy, rows, to).terms = {{from}};
  link_.Flush();
}

void DeviceVectors::SetAnchor(AnchorTerms anchor) {
  std::vector<Listed> lists;
  for (size_t i = 0; i < anchor.push.size(); ++i)
    List(i, anchor.push[i], link_.TypeOf(i, Vector::kAnchor), anchor.push_share, lists);
  link_.GiveListed(Operation::kSetAnchor, Vector::kAnchor, lists, anchor.terms,
                   /*every_piece=*/true);
  link_.Flush();
}

absl::Status DeviceVectors::Publish() {
  const auto floats = PlacesWhere(layout_, [&](size_t i) { return IsFloat(layout_[i].dtype); });
  const std::vector<double> peaks = Peaks(floats, Vector::kModel);
  for (const size_t i : floats)
    ABSL_RETURN_IF_ERROR(InTensor(layout_[i], CheckPeak(peaks[i], INFINITY)));
  Copy(PlacesWhere(layout_, [](size_t) { return true; }), Vector::kPublished, Vector::kModel);
  std::ranges::fill(hashes_, std::nullopt);
  return absl::OkStatus();
}

// The host works out the new values of the entries that a list names, so their hash stays known.
void DeviceVectors::Apply(std::span<const CompressedTensor> result) {
  std::vector<CompressedTensor> whole = Absent(layout_);
  std::vector<CompressedTensor> replaced = Absent(layout_);
  std::vector<Listed> steps;
  for (size_t i = 0; i < result.size(); ++i) {
    if (result[i].replaces) {
      replaced[i] = OwningDense(Scaled(result[i], link_.TypeOf(i, Vector::kPublished), 1));
    } else if (!GoesAsList(result[i]) && std::holds_alternative<DenseForm>(result[i].form)) {
      whole[i] = result[i];
    } else {
      List(i, result[i], link_.TypeOf(i, Vector::kPublished), 1, steps);
    }
  }
  const auto mixed = PlacesWhere(layout_, [&](size_t i) { return result[i].kept != 0; });
  link_.Read(mixed, Vector::kPublished, [&](size_t i, Tensor values) {
    ApplyTo(result[i], values.mutable_view());
    replaced[i] = OwningDense(std::move(values));
  });
  Add(Vector::kPublished, whole, 1);
  Put(Vector::kPublished, replaced);
  for (size_t i = 0; i < result.size(); ++i) {
    if (result[i].replaces) hashes_[i] = HashOf(std::get<DenseForm>(replaced[i].form).values);
  }

  std::vector<Listed> weights;
  weights.reserve(steps.size());
  for (Listed& step : steps) weights.push_back({step.tensor, std::move(step.indices)});
  link_.Gather(Vector::kPublished, weights);
  for (size_t n = 0; n < weights.size(); ++n) {
    const uint32_t before = HashOfEntries(weights[n]);
    AddTo(OwningDense(std::move(steps[n].values)), 1, weights[n].values.mutable_view());
    if (std::optional<uint32_t>& hash = hashes_[weights[n].tensor])
      *hash += HashOfEntries(weights[n]) - before;
  }
  link_.GiveListed(Operation::kPut, Vector::kPublished, weights);
  link_.Flush();
}

uint32_t DeviceVectors::BaseChecksum() {
  link_.Read(PlacesWhere(layout_, [&](size_t i) { return !hashes_[i]; }), Vector::kPublished,
             [&](size_t i, const Tensor& values) { hashes_[i] = HashOf(values.view()); });
  std::vector<uint32_t> hashes;
  hashes.reserve(hashes_.size());
  for (const std::optional<uint32_t>& hash : hashes_) hashes.push_back(hash.value());
  return BaseChecksumOf(hashes);
}

std::vector<double> DeviceVectors::Peaks(Places places, Vector vector) {
  std::vector<double> peaks;
  for (const std::vector<double>& of_holders : link_.Measure(Operation::kPeak, places, vector)) {
    const double peak = Peak(View(of_holders));
    peaks.push_back(std::isnan(peak) ? INFINITY : peak);
  }
  return peaks;
}

absl::Status DeviceVectors::Check(Places places, double limit) {
  std::vector<size_t> floats(places.begin(), places.end());
  std::erase_if(floats, [&](size_t i) { return !IsFloat(layout_[i].dtype); });
  const std::vector<double> peaks = Peaks(floats, kDeparture);
  for (const size_t i : floats) {
    const bool buffer = layout_[i].role == Role::kBuffer;
    ABSL_RETURN_IF_ERROR(InTensor(layout_[i], CheckPeak(peaks[i], buffer ? DBL_MAX : limit)));
  }
  return absl::OkStatus();
}

std::vector<size_t> DeviceVectors::Edited(Places places) {
  const std::vector<double> peaks = Peaks(places, Vector::kChange);
  return PlacesWhere(layout_, [&](size_t i) { return peaks[i] != 0; });
}

std::vector<double> DeviceVectors::SquaredNorms(Places places, Vector vector) {
  Create(places, vector);
  const auto norms = link_.Measure(Operation::kNorm, places, vector);
  std::vector<double> squared;
  for (const size_t i : places)
    squared.push_back(std::inner_product(norms[i].begin(), norms[i].end(), norms[i].begin(), 0.0));
  return squared;
}

void DeviceVectors::Read(Places places, Vector vector,
                         absl::FunctionRef<void(size_t tensor, const Update&)> visit) {
  Create(places, vector);
  link_.Read(places, vector, [&](size_t i, const Tensor& values) { visit(i, {values.view()}); });
}

DenseForm DeviceVectors::Stretch(size_t tensor, Vector vector, size_t begin, size_t count) {
  return std::get<DenseForm>(OwningDense(link_.ReadStretch(tensor, vector, begin, count)).form);
}

}  // namespace gradwire::client
