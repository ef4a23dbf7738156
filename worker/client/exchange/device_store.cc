#include "worker/client/exchange/device_store.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/round/uplink.h"

namespace gradwire::client {
namespace {

std::vector<float> FloatsOf(const Tensor& tensor) {
  std::vector<float> floats(tensor.size());
  Convert(tensor.view(), MutableView(floats));
  return floats;
}

}  // namespace

class DeviceStore::DeviceWriter final : public Writer {
 public:
  DeviceWriter(DeviceStore& store, ModelState state) : store_(store), state_(state) {}

  void Apply(std::span<const CompressedTensor> result) override {
    PrepareModel();
    store_.weights_.Apply(result);
    for (size_t i = 0; steps_aside_ && i < result.size(); ++i) {
      if (result[i].replaces) store_.vectors_.Order(i, operation::Clear{Vector::kSpare});
    }
  }

  absl::Status Replace(std::string_view snapshot) override {
    PrepareModel();
    if (state_ == ModelState::kAnchored) state_ = ModelState::kUnknown;
    return store_.weights_.Replace(snapshot);
  }

  ModelState Finish() override {
    for (const size_t i : steps_aside_ ? Parameters() : std::vector<size_t>()) {
      store_.vectors_.Order(i, operation::Accumulate{Vector::kSpare, 1, Vector::kPublished, 1});
      if (!store_.leaves_alone(i))
        store_.vectors_.Order(i, operation::Copy{Vector::kModel, Vector::kSpare});
      store_.vectors_.Order(i, operation::Clear{Vector::kSpare});
    }
    store_.vectors_.Run();
    if (state_ != ModelState::kUnknown) return state_;
    store_.Copy(store_.Where([&](size_t i) { return !store_.leaves_alone(i); }), Vector::kModel,
                Vector::kPublished);
    return ModelState::kPublished;
  }

 private:
  std::vector<size_t> Parameters() const {
    return store_.Where([&](size_t i) { return store_.is_parameter(i); });
  }

  void PrepareModel() {
    if (state_ == ModelState::kPublished) state_ = ModelState::kUnknown;
    if (state_ == ModelState::kLocalSteps && !std::exchange(steps_aside_, true))
      store_.Copy(Parameters(), Vector::kSpare, Vector::kChange);
  }

  DeviceStore& store_;
  ModelState state_;
  bool steps_aside_ = false;
};

DeviceStore::DeviceStore(const ExchangeSpec& spec, int world_size, std::unique_ptr<Device> device)
    : layout_(spec.layout),
      compressor_(spec.recipe.uplink),
      world_size_(world_size),
      all_(layout_.size()),
      vectors_(layout_, std::move(device)),
      weights_(layout_, vectors_),
      trains_(layout_.size()) {
  std::iota(all_.begin(), all_.end(), 0);
  for (const size_t i : all_) {
    if (!IsFloat(layout_[i].dtype)) vectors_.Order(i, operation::HoldAs{HeldAs(layout_[i].dtype)});
  }
}

absl::Status DeviceStore::CheckFits(Model model) const {
  if (model.size() == layout_.size()) return absl::OkStatus();
  return Invalid("there are ", model.size(), " tensors, expected ", layout_.size());
}

void DeviceStore::Copy(std::span<const size_t> tensors, Vector to, Vector from) {
  for (const size_t i : tensors) vectors_.Order(i, operation::Copy{to, from});
  vectors_.Run();
}

absl::Status DeviceStore::Publish(Model /*model*/) {
  const std::vector<double> peaks = vectors_.Peaks(all_, Vector::kModel);
  for (const size_t i : all_)
    ABSL_RETURN_IF_ERROR(InTensor(layout_[i], CheckPeak(peaks.at(i), INFINITY)));
  Copy(all_, Vector::kPublished, Vector::kModel);
  weights_.Reset(true);
  return absl::OkStatus();
}

std::unique_ptr<ModelStore::Writer> DeviceStore::Write(Model /*model*/, ModelState state) {
  return std::make_unique<DeviceWriter>(*this, state);
}

std::vector<size_t> DeviceStore::Edited(Model /*model*/, std::span<const size_t> tensors) {
  const std::vector<double> peaks = vectors_.Peaks(tensors, Vector::kChange);
  std::vector<size_t> edited;
  for (size_t n = 0; n < tensors.size(); ++n) {
    if (peaks.at(n) != 0) edited.push_back(tensors[n]);
  }
  return edited;
}

bool DeviceStore::EditedThroughout(Model /*model*/, size_t tensor, size_t parts) {
  const Tensor change = vectors_.Read(tensor, Vector::kChange);
  std::vector<bool> edited(std::clamp<size_t>(change.size() / kBlockSize, 1, parts));
  for (size_t begin = 0; begin < change.size(); begin += kBlockSize) {
    if (Peak(change.view().Slice(begin, std::min(kBlockSize, change.size() - begin))) != 0)
      edited[begin / kBlockSize % edited.size()] = true;
  }
  return std::ranges::count(edited, false) == 0;
}

double DeviceStore::SquaredChange(Model /*model*/, size_t tensor) {
  return vectors_.SquaredNorms({&tensor, 1}, Vector::kChange).at(0);
}

absl::StatusOr<std::vector<bool>> DeviceStore::CheckChanges(std::span<const size_t> tensors) {
  const std::vector<double> peaks = vectors_.Peaks(tensors, Vector::kChange);
  std::vector<bool> changed(layout_.size());
  for (size_t n = 0; n < tensors.size(); ++n) {
    const absl::Status status =
        CheckPeak(peaks.at(n), is_parameter(tensors[n]) ? kMaxUpdateMagnitude : DBL_MAX);
    if (!status.ok()) return AsBadUpdate(InTensor(layout_[tensors[n]], status));
    changed[tensors[n]] = peaks[n] != 0;
  }
  return changed;
}

double DeviceStore::ClipFactorOf(Model model, std::span<const size_t> parameters) {
  if (compressor_.clip_norm == 0) return 1;
  const std::vector<double> norms = vectors_.SquaredNorms(parameters, Vector::kChange);
  double squared_norm = 0;
  for (size_t n = 0; n < parameters.size(); ++n) {
    const double rate = model[parameters[n]].rate;
    if (rate > 0) squared_norm += norms.at(n) / (rate * rate);
  }
  return ClipFactor(compressor_, world_size_, squared_norm);
}

std::vector<CompressedTensor> DeviceStore::CompressResiduals(std::span<const size_t> tensors,
                                                             RoundSettings round) {
  const auto count = [density = round.density](size_t size) {
    return EntriesToKeep(size, density);
  };
  for (const size_t i : tensors) vectors_.Order(i, operation::Select{count(layout_[i].size())});
  const std::vector<Entries> answers = vectors_.Run();
  Compressor exact = compressor_;
  exact.sample_fraction = 1;
  std::vector<CompressedTensor> sent;
  sent.reserve(layout_.size());
  for (const TensorSpec& tensor : layout_) sent.push_back({tensor.size(), AbsentForm{}});
  for (size_t n = 0; n < tensors.size(); ++n) {
    const size_t i = tensors[n];
    std::vector<float> candidates = FloatsOf(answers.at(n).values);
    round.density = std::min(1.0, static_cast<double>(count(sent[i].size)) /
                                      static_cast<double>(std::max<size_t>(candidates.size(), 1)));
    round.max_magnitude = LargestFinite(layout_[i].dtype);
    sent[i].form =
        MethodOf(exact).compress({candidates.size(), nullptr, candidates}, exact, round).form;
    std::vector<uint32_t>& indices = std::get<SparseForm>(sent[i].form).indices;
    for (uint32_t& index : indices) index = answers[n].indices.value()[index];
    vectors_.Add(i, Vector::kResidual, sent[i], -1);
    if (compressor_.momentum != 0) vectors_.PutZeros(i, Vector::kMomentum, indices);
  }
  vectors_.Run();
  return sent;
}

// These methods send every entry, so every entry crosses to the host.
CompressedTensor DeviceStore::CompressWhole(size_t tensor, const RoundSettings& round) {
  const auto values = std::make_shared<Tensor>(
      vectors_.Read(tensor, compressor_.momentum != 0 ? Vector::kMomentum : Vector::kChange));
  const Update update = {values->view()};
  std::vector<float> missed = FloatsOf(vectors_.Read(tensor, Vector::kResidual));
  vectors_.Order(tensor, operation::Clear{Vector::kResidual});
  CompressedTensor sent =
      MethodOf(compressor_)
          .compress({update.size(), &update, missed, round.threads}, compressor_, round);
  if (auto* dense = std::get_if<DenseForm>(&sent.form); dense != nullptr && !dense->owner)
    dense->owner = values;
  return sent;
}

CompressedTensor DeviceStore::CompressBufferAt(size_t tensor, bool changed) {
  if (!changed) return {layout_[tensor].size(), SparseForm{}};
  return ReadModel({}, tensor);
}

CompressedTensor DeviceStore::ReadModel(Model /*model*/, size_t tensor) {
  return Replacement(vectors_.Read(tensor, Vector::kModel).view(), HeldAs(layout_[tensor].dtype));
}

double DeviceStore::SquaredWeights(std::span<const size_t> tensors) {
  const std::vector<double> norms = vectors_.SquaredNorms(tensors, Vector::kPublished);
  return std::accumulate(norms.begin(), norms.end(), 0.0);
}

absl::StatusOr<SharedBytes> DeviceStore::Compress(Model model, uint64_t round,
                                                  const StepOptions& options, ModelState& state) {
  const std::vector<size_t> present = Where([&](size_t i) { return model[i].present; });
  for (const size_t i : present) {
    if (const absl::Status status = CheckRate(model[i].rate); !status.ok())
      return AsBadUpdate(InTensor(layout_[i], status));
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<bool> changed, CheckChanges(present));
  const auto parameters = Where([&](size_t i) { return model[i].present && is_parameter(i); });
  const auto scale = static_cast<float>(ClipFactorOf(model, parameters));
  const auto momentum = static_cast<float>(compressor_.momentum);
  const bool sparse = MethodOf(compressor_).sparse();
  for (const size_t i : parameters) {
    using operation::Accumulate;
    if (momentum != 0)
      vectors_.Order(i, Accumulate{Vector::kMomentum, momentum, Vector::kChange, scale});
    if (!sparse) continue;
    vectors_.Order(i, momentum != 0 ? Accumulate{Vector::kResidual, 1, Vector::kMomentum, 1}
                                    : Accumulate{Vector::kResidual, 1, Vector::kChange, scale});
  }
  RoundSettings settings = {.density = DensityInRound(compressor_, round),
                            .threads = options.threads};
  std::vector<CompressedTensor> sent =
      CompressResiduals(sparse ? parameters : std::vector<size_t>(), settings);
  std::string payload = StartPayload();
  for (const size_t i : all_) {
    settings.rate = static_cast<float>(model[i].rate);
    if (model[i].present && sent[i].absent())
      sent[i] = is_parameter(i) ? CompressWhole(i, settings) : CompressBufferAt(i, changed[i]);
    AppendRecord(std::exchange(sent[i], {}), payload);
  }
  vectors_.Run();
  state = ModelState::kUnknown;
  return Share(std::move(payload));
}

absl::Status DeviceStore::TakeBack(const SharedBytes& payload, bool /*skipped*/) {
  if (!payload || payload->empty() || MethodOf(compressor_).sends_signs()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const auto sent, DecodePayload(payload, layout_));
  for (const size_t i : all_) {
    if (!is_parameter(i) || sent[i].absent() || sent[i].replaces) continue;
    vectors_.Add(i, Vector::kResidual, sent[i], 1);
    NoteTrained(i);
  }
  vectors_.Run();
  return absl::OkStatus();
}

void DeviceStore::ForgetUnsent() {
  for (const size_t i : all_) ForgetUnsent(i);
  vectors_.Run();
}

// The device hears of it with the next orders.
void DeviceStore::ForgetUnsent(size_t tensor) {
  vectors_.Order(tensor, operation::Clear{Vector::kResidual});
  vectors_.Order(tensor, operation::Clear{Vector::kMomentum});
  trains_[tensor] = false;
}

double DeviceStore::SquaredResidual() {
  const std::vector<double> norms = vectors_.SquaredNorms(all_, Vector::kResidual);
  return std::accumulate(norms.begin(), norms.end(), 0.0);
}

void DeviceStore::ClearWhereChanged() {
  for (const size_t i : all_) {
    const Tensor before = vectors_.Read(i, Vector::kSpare);
    const Tensor after = vectors_.Read(i, Vector::kPublished);
    const std::vector<uint32_t> changed = ChangedEntries(before.view(), after.view());
    vectors_.PutZeros(i, Vector::kResidual, changed);
    vectors_.PutZeros(i, Vector::kMomentum, changed);
    vectors_.RunNow(i, operation::Clear{Vector::kSpare});
  }
}

absl::Status DeviceStore::TakeSteps(Model /*model*/, float residual_decay, int /*threads*/) {
  const auto read = Where([&](size_t i) { return trains(i) || !is_parameter(i); });
  ABSL_RETURN_IF_ERROR(CheckChanges(read).status());
  for (const size_t i : Where([&](size_t i) { return trains(i) && !leaves_alone(i); }))
    vectors_.Order(i, operation::Accumulate{Vector::kResidual, residual_decay, Vector::kChange, 1});
  vectors_.Run();
  return absl::OkStatus();
}

std::vector<size_t> DeviceStore::ChangedBuffers() {
  return Edited({}, Where([&](size_t i) { return !is_parameter(i) && !leaves_alone(i); }));
}

uint64_t DeviceStore::BufferBytes(Model /*model*/) {
  uint64_t bytes = 0;
  for (const size_t i : ChangedBuffers())
    bytes += layout_[i].size() * ByteWidth(HeldAs(layout_[i].dtype));
  return bytes;
}

SharedBytes DeviceStore::EncodeResidual(Model /*model*/, Sparsity sparsity, bool with_buffers,
                                        int threads) {
  std::vector<CompressedTensor> sent = CompressResiduals(
      Where([&](size_t i) { return trains(i); }),
      {.density = sparsity.density, .threads = threads, .coding = sparsity.coding});
  if (with_buffers) {
    const std::vector<size_t> changed = ChangedBuffers();
    for (const size_t i : all_) {
      if (!is_parameter(i) && !leaves_alone(i))
        sent[i] = CompressBufferAt(i, std::ranges::binary_search(changed, i));
    }
  }
  return Share(EncodePayload(sent));
}

absl::Status DeviceStore::MoveAnchor(const SharedBytes& push, AnchorShares shares) {
  std::vector<CompressedTensor> sent(layout_.size());
  if (push) {
    ABSL_ASSIGN_OR_RETURN(sent, DecodePayload(push, layout_));
  }
  shares_ = shares;
  for (const size_t i : Where([&](size_t i) { return is_parameter(i); })) {
    operation::MoveAnchor move = {shares, std::nullopt};
    if (!sent[i].absent() && !sent[i].replaces && shares.push != 0)
      move.push = EntriesOf(sent[i], HeldAs(layout_[i].dtype), shares.push);
    vectors_.Order(i, std::move(move));
  }
  vectors_.Run();
  return absl::OkStatus();
}

void DeviceStore::WriteAnchor(Model /*model*/, int /*threads*/) {
  Copy(Where([&](size_t i) { return trains(i) && !leaves_alone(i); }), Vector::kModel,
       Vector::kAnchor);
}

void DeviceStore::WriteUntrained(Model /*model*/) {
  Copy(Where([&](size_t i) { return !trains(i) && is_parameter(i) && !leaves_alone(i); }),
       Vector::kModel, Vector::kPublished);
}

std::shared_ptr<const CompressorState> DeviceStore::Unsent() {
  auto unsent = std::make_shared<CompressorState>(layout_, compressor_);
  for (const size_t i : all_) {
    std::vector<float> residual = FloatsOf(vectors_.Read(i, Vector::kResidual));
    if (trains(i) && MethodOf(compressor_).sparse()) residual.resize(layout_[i].size());
    unsent->feedback[i].set_residual(std::move(residual));
    unsent->momentum[i] = FloatsOf(vectors_.Read(i, Vector::kMomentum));
  }
  return unsent;
}

void DeviceStore::Load(std::optional<Weights> weights, CompressorState unsent) {
  ForgetUnsent();
  weights_.Reset(weights.has_value());
  for (const size_t i : all_) {
    if (weights) weights_.Put(i, weights->tensor(i));
    const std::span<const float> residual = unsent.feedback[i].residual();
    trains_[i] = !residual.empty();
    if (trains_[i]) vectors_.Put(i, Vector::kResidual, View(residual));
    if (!unsent.momentum[i].empty()) vectors_.Put(i, Vector::kMomentum, View(unsent.momentum[i]));
  }
}

void DeviceStore::Restore(std::optional<std::vector<bool>> trained) {
  ForgetUnsent();
  for (const size_t i : all_) vectors_.Order(i, operation::Restore{trained.has_value()});
  vectors_.Run();
  weights_.Reset(true);
  if (trained) trains_ = *std::move(trained);
}

}  // namespace gradwire::client
