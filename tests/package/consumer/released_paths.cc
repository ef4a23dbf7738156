// A program written against release 8e4869e, with every include path that it installed.
#include "common/codec/compressed_tensor.h"
#include "common/compression/bit_counts.h"
#include "common/compression/options.h"
#include "common/compression/recipe.h"
#include "common/experience/collate.h"
#include "common/experience/split.h"
#include "common/experience/value.h"
#include "common/io/reuse.h"
#include "common/sinkhorn/options.h"
#include "common/tensor/huge_pages.h"
#include "common/tensor/layout.h"
#include "common/tensor/tensor.h"
#include "common/tensor/view.h"
#include "common/timesteps/timestep_sampler.h"
#include "common/topology/diffusion.h"
#include "common/topology/graph.h"
#include "worker/client/exchange.h"
#include "worker/client/group.h"
#include "worker/client/neighbor_mixer.h"
#include "worker/client/options.h"
#include "worker/client/replay_buffer.h"
#include "worker/client/replica.h"
#include "worker/client/round.h"
#include "worker/client/stats.h"
#include "worker/torch/gradwire.h"
#include "worker/torch/neighbors.h"
#include "worker/torch/replay.h"
#include "worker/torch/routing.h"

int main() {
  const gradwire::TrainingOptions options = {.compressor = gradwire::Dgc(0.01), .overlap = true};
  const gradwire::CompressedTensor tensor = {4, gradwire::SparseForm{{1}, {2}}};
  const bool works = gradwire::ChooseRecipe(options, {}).ok() && gradwire::Peak(tensor) == 2 &&
                     gradwire::NominalBits(tensor, gradwire::Method::kDgc) == 48 &&
                     gradwire::topology::Graph::Exponential(4).ok();
  return works ? 0 : 1;
}
