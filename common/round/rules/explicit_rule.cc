// The rule of explicit settings: a push is the compressed change from the published weights, with
// DGC's clipping, momentum correction, momentum masking and warm-up where the compressor has them.
#include <array>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/random.h"
#include "common/round/push_rule.h"

namespace gradwire {
namespace {

class ExplicitRule final : public PushRule {
 public:
  ExplicitRule(const ExchangeSpec& spec, int world_size, uint32_t rank)
      : PushRule(spec), compressor_(spec.recipe.uplink), world_size_(world_size), rank_(rank) {}

  absl::StatusOr<Encoded> Push(Vectors& vectors, const PushPlan& plan) override {
    const auto present = [&](bool parameters) {
      return PlacesWhere(layout(), [&](size_t i) {
        return plan.model[i].present && is_parameter(i) == parameters;
      });
    };
    const std::vector<size_t> parameters = present(true);
    ABSL_RETURN_IF_ERROR(Check(vectors, plan));
    can_undo_ = plan.undo_if_skipped;
    if (can_undo_) {
      for (const auto& [vector, copy] : kUndo) vectors.Copy(All(), copy, vector);
    }
    Term update = {Vector::kChange, ClipFactor(vectors, parameters, plan) * StepScale(plan)};
    if (compressor_.momentum != 0) {
      vectors.Accumulate(parameters, Vector::kMomentum, static_cast<float>(compressor_.momentum),
                         std::exchange(update, {Vector::kMomentum}));
    }
    const std::vector<RoundSettings> settings = SettingsFor(plan);
    std::vector<CompressedTensor> sent = Absent(layout());
    if (method().sparse()) {
      sent = SendLargest(vectors, parameters, CorrectResidual(vectors, parameters, update, plan),
                         [&](size_t i) { return settings[i]; });
      if (compressor_.momentum != 0) MaskMomentum(vectors, sent);
    }
    // The buffers of a model that absent ranks hold would otherwise become those of the rest.
    if (!plan.correction.firmly_held) SendBuffers(vectors, present(false), sent);
    if (method().sparse()) return Encode(std::move(sent), layout(), plan.coding);

    PayloadWriter writer(layout(), plan.coding,
                         method().lossless() ? MaxPayloadBytes(layout()) : 0);
    for (size_t i = 0; i < sent.size(); ++i) {
      if (!plan.model[i].present || !is_parameter(i)) writer.Set(i, std::move(sent[i]));
    }
    if (IsCorrected(plan))
      return SendCorrected(vectors, parameters, update, plan, settings, std::move(writer));
    ABSL_RETURN_IF_ERROR(SendWhole(vectors, parameters, update.vector, settings, writer));
    return std::move(writer).Finish();
  }

  void Forget(Vectors& vectors, Places places) override {
    PushRule::Forget(vectors, places);
    can_undo_ = false;
  }

  void TakeBack(Vectors& vectors, std::span<const CompressedTensor> sent, bool skipped) override {
    if (!skipped || !std::exchange(can_undo_, false))
      return PushRule::TakeBack(vectors, sent, skipped);
    for (const auto& [vector, copy] : kUndo) vectors.Copy(All(), vector, copy);
  }

 private:
  // Each vector, and its copy from before the last push.
  static constexpr std::array<std::pair<Vector, Vector>, 2> kUndo = {
      {{Vector::kResidual, {"earlier residual"}}, {Vector::kMomentum, {"earlier momentum"}}}};

  const MethodInfo& method() const { return MethodOf(compressor_); }
  std::vector<size_t> All() const {
    return PlacesWhere(layout(), [](size_t) { return true; });
  }
  // Plain signs change no state, so the pass that packs them can also be the check.
  bool checks_as_it_sends() const {
    return method().sends_signs() && compressor_.momentum == 0 && !spec().stateless();
  }

  // A vote gives each rank one voice, whatever its rate.
  double StepScale(const PushPlan& plan) const {
    return method().sends_signs() ? 1 : plan.correction.step_scale;
  }
  bool FeedsSignsBack(const PushPlan& plan) const {
    return method().sends_signs() && plan.correction.strength >= 0.5;
  }
  bool IsCorrected(const PushPlan& plan) const {
    return plan.correction.pull != 0 || StepScale(plan) != 1 || FeedsSignsBack(plan);
  }

  absl::Status Check(Vectors& vectors, const PushPlan& plan) const {
    std::vector<size_t> unchecked;
    for (size_t i = 0; i < plan.model.size(); ++i) {
      const Slot& slot = plan.model[i];
      if (!slot.present) continue;
      if (std::isnan(slot.rate) || slot.rate < 0 || slot.rate > kMaxUpdateMagnitude)
        return InTensor(layout()[i],
                        Invalid("the rate must be finite and not negative, not ", slot.rate));
      if (!is_parameter(i) || !checks_as_it_sends() || IsCorrected(plan)) unchecked.push_back(i);
    }
    return vectors.Check(unchecked, spec().stateless() ? DBL_MAX : kMaxUpdateMagnitude);
  }

  // The gradient, which is the change with its rates divided out, may have its share of the norm.
  double ClipFactor(Vectors& vectors, Places parameters, const PushPlan& plan) const {
    if (compressor_.clip_norm == 0) return 1;
    const std::vector<double> norms = vectors.SquaredNorms(parameters, Vector::kChange);
    double squared_norm = 0;
    for (size_t n = 0; n < parameters.size(); ++n) {
      const double rate = plan.model[parameters[n]].rate;
      if (rate > 0) squared_norm += norms[n] / (rate * rate);
    }
    const double limit = compressor_.clip_norm / std::sqrt(world_size_);
    return squared_norm > limit * limit ? limit / std::sqrt(squared_norm) : 1;
  }

  std::vector<RoundSettings> SettingsFor(const PushPlan& plan) const {
    const double density = DensityInRound(compressor_, plan.round);
    SeededRandom seeds(rank_, plan.round);
    std::vector<RoundSettings> settings;
    settings.reserve(layout().size());
    for (size_t i = 0; i < layout().size(); ++i) {
      settings.push_back({density, seeds.Next(), LargestFinite(layout()[i].dtype),
                          static_cast<float>(plan.model[i].rate), plan.threads});
    }
    return settings;
  }

  // Momentum that outlived the entry it was sent with would push in a stale direction.
  static void MaskMomentum(Vectors& vectors, std::vector<CompressedTensor> sent) {
    for (CompressedTensor& tensor : sent) {
      if (auto* sparse = std::get_if<SparseForm>(&tensor.form))
        std::ranges::fill(sparse->values, 0.0F);
    }
    vectors.Put(Vector::kMomentum, sent);
  }

  // Gives what is still to be added to the residual. Where ranks disagree, each piles up entries
  // that the others' would cancel, and dgc would send those whole, hundreds of rounds apart.
  std::optional<Term> CorrectResidual(Vectors& vectors, Places parameters, Term update,
                                      const PushPlan& plan) const {
    const float decay = compressor_.method == Method::kDgc ? plan.correction.stale_decay : 1;
    if (decay == 1 && plan.correction.pull == 0) return update;
    vectors.Accumulate(parameters, Vector::kResidual, decay, update);
    PullBack(vectors, parameters, Vector::kResidual, plan.correction);
    return std::nullopt;
  }

  // Among ranks that disagree, plain signs let many slight opinions outvote one strong one. With
  // error feedback, a slight one changes its sign from round to round.
  absl::StatusOr<Encoded> SendCorrected(Vectors& vectors, Places parameters, Term update,
                                        const PushPlan& plan,
                                        std::span<const RoundSettings> settings,
                                        PayloadWriter writer) const {
    constexpr float kErrorDecay = 0.98F;
    Correction correction = plan.correction;
    std::vector<double> squares;
    if (method().sends_signs()) {
      squares = vectors.SquaredNorms(parameters, update.vector);
      double sent_squares = 0;
      for (const size_t i : parameters)
        sent_squares +=
            plan.model[i].rate * plan.model[i].rate * static_cast<double>(layout()[i].size());
      // The ground is made of signs, and so is in other units than the update.
      const double sum = std::accumulate(squares.begin(), squares.end(), 0.0);
      correction.ground_scale *= sent_squares > 0 ? std::sqrt(sum / sent_squares) : 0;
    }
    vectors.Accumulate(parameters, kDrift, FeedsSignsBack(plan) ? kErrorDecay : 0, update);
    PullBack(vectors, parameters, kDrift, correction);
    ABSL_RETURN_IF_ERROR(SendWhole(vectors, parameters, kDrift, settings, writer));
    Encoded encoded = std::move(writer).Finish();
    if (!FeedsSignsBack(plan)) {
      vectors.Clear(parameters, kDrift);
      return encoded;
    }
    std::vector<CompressedTensor> meant = Absent(layout());
    for (size_t n = 0; n < parameters.size(); ++n) {
      const CompressedTensor& sent = encoded.tensors[parameters[n]];
      const auto* signs = std::get_if<SignForm>(&sent.form);
      if (signs == nullptr) continue;
      meant[parameters[n]].form.emplace<SignForm>(*signs).scale =
          static_cast<float>(std::sqrt(squares[n] / static_cast<double>(sent.size)));
    }
    vectors.Add(kDrift, meant, -1);
    return encoded;
  }

  // For the methods that send every entry. Their residual holds only pushes that missed a round.
  absl::Status SendWhole(Vectors& vectors, Places parameters, Vector source,
                         std::span<const RoundSettings> settings, PayloadWriter& writer) const {
    std::vector<ErrorFeedback> feedback;
    for (const TensorSpec& tensor : layout()) feedback.emplace_back(compressor_, tensor.size());
    for (const size_t i : parameters) {
      const size_t size = layout()[i].size();
      if (!vectors.Has(i, Vector::kResidual)) continue;
      feedback[i].Add({size, vectors.Stretch(i, Vector::kResidual, 0, size)}, 1);
      vectors.Clear({&i, 1}, Vector::kResidual);
    }
    absl::Status status;
    vectors.Read(parameters, source, [&](size_t i, const Update& update) {
      auto sent = checks_as_it_sends() ? feedback[i].Compress(update, settings[i])
                                       : feedback[i].CompressChecked(update, settings[i]);
      status.Update(InTensor(layout()[i], sent.status()));
      if (status.ok()) writer.Set(i, *std::move(sent));
    });
    return status;
  }

  const Compressor& compressor_;
  const int world_size_;
  const uint32_t rank_;
  bool can_undo_ = false;
};

}  // namespace

std::unique_ptr<PushRule> MakeExplicitRule(const ExchangeSpec& spec, int world_size,
                                           uint32_t rank) {
  return std::make_unique<ExplicitRule>(spec, world_size, rank);
}

}  // namespace gradwire
