#include "worker/torch/moments.h"

#include <cfloat>
#include <cmath>
#include <numeric>
#include <unordered_map>
#include <vector>

#include "torch/utils.h"

namespace gradwire {
namespace {

struct SecondMoment {
  at::Tensor parameter;
  at::Tensor values = {};  // Undefined before the parameter's first gradient.
  double bias = 1;         // What the optimizer divides them by.

  int64_t rows() const { return parameter.dim() < 2 ? 0 : parameter.size(0); }
  int64_t columns() const { return parameter.numel() / std::max<int64_t>(rows(), 1); }
};

template <typename Options, typename State>
void FindMoments(torch::optim::Optimizer& inner,
                 std::unordered_map<const void*, SecondMoment>& moments) {
  for (const torch::optim::OptimizerParamGroup& group : inner.param_groups()) {
    const auto* options = dynamic_cast<const Options*>(&group.options());
    for (const at::Tensor& parameter : group.params()) {
      if (options == nullptr || parameter.numel() == 0 || parameter.is_complex()) continue;
      SecondMoment& moment = moments[parameter.unsafeGetTensorImpl()] = {parameter};
      const auto state = inner.state().find(parameter.unsafeGetTensorImpl());
      if (state == inner.state().end()) continue;
      const auto& own = static_cast<const State&>(*state->second);
      moment.values = own.exp_avg_sq();
      moment.bias = 1 - std::pow(std::get<1>(options->betas()), own.step());
    }
  }
}

at::Tensor FactorsOf(const SecondMoment& moment) {
  if (!moment.values.defined()) return at::zeros(moment.rows() + moment.columns(), at::kFloat);
  const at::Tensor matrix = moment.values.reshape({-1, moment.columns()});
  const at::Tensor columns = matrix.mean(0, false, at::kFloat);
  const at::Tensor factors =
      moment.rows() == 0 ? columns : at::cat({matrix.mean(1, false, at::kFloat), columns});
  return (factors / moment.bias).cpu();
}

void Adopt(const SecondMoment& moment, const at::Tensor& factors) {
  const at::Tensor rows = factors.slice(0, 0, moment.rows());
  at::Tensor shared = factors.slice(0, moment.rows()) * moment.bias;
  if (moment.rows() > 0) shared = at::outer(rows / rows.mean().clamp_min(FLT_MIN), shared);
  moment.values.mul_(MomentNews::kKeptShare)
      .clamp_min_(shared.view(moment.values.sizes()).to(moment.values.scalar_type()));
}

}  // namespace

void ShareMoments(Replica& replica, torch::optim::Optimizer& inner,
                  std::span<const at::Tensor> tensors) {
  if (!replica.has_moment_news()) return;
  const torch::NoGradGuard no_gradients;
  std::unordered_map<const void*, SecondMoment> found;
  FindMoments<torch::optim::AdamOptions, torch::optim::AdamParamState>(inner, found);
  FindMoments<torch::optim::AdamWOptions, torch::optim::AdamWParamState>(inner, found);
  std::vector<SecondMoment> moments;
  std::vector<int64_t> sizes;
  for (const at::Tensor& tensor : tensors) {
    const auto moment = found.find(tensor.unsafeGetTensorImpl());
    if (moment == found.end()) continue;
    moments.push_back(moment->second);
    sizes.push_back(moment->second.rows() + moment->second.columns());
  }
  const MomentNews news = replica.TakeMomentNews();
  if (!moments.empty() && std::ssize(news.shared) == std::reduce(sizes.begin(), sizes.end())) {
    const std::vector<at::Tensor> parts =
        at::tensor(news.shared, at::kFloat).split_with_sizes(sizes);
    for (size_t i = 0; i < moments.size(); ++i) {
      if (moments[i].values.defined()) Adopt(moments[i], parts[i].to(moments[i].values.device()));
    }
  }
  if (!news.wanted) return;
  std::vector<float> own;
  for (const SecondMoment& moment : moments) {
    const at::Tensor factors = FactorsOf(moment);
    own.insert(own.end(), factors.const_data_ptr<float>(),
               factors.const_data_ptr<float>() + factors.numel());
  }
  replica.GiveMoments(own);
}

}  // namespace gradwire
