// The second moments of LibTorch's Adam and AdamW, as the factors of MomentNews.
#pragma once

#include <span>

#include "gradwire/training.h"
#include "torch/optim.h"

namespace gradwire {

// Takes in the mean that has come, and gives this site's own if they are wanted. `tensors` are in
// the order of the layout.
void ShareMoments(Replica& replica, torch::optim::Optimizer& inner,
                  std::span<const at::Tensor> tensors);

}  // namespace gradwire
