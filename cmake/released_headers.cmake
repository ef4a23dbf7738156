# The include paths of release 8e4869e, which programs may go on using. They are installed below
# include/gradwire, and each forwards to the header that now has its names.

# These headers were installed by that release, and have no place in include/gradwire.
foreach(header
    common/base/buffer_pool.h
    common/codec/compressed_tensor.h
    common/compression/bit_counts.h
    common/tensor/huge_pages.h
    common/tensor/tensor.h)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION include/gradwire/${folder})
endforeach()

function(gradwire_forward target)
  foreach(path IN LISTS ARGN)
    set(text "#pragma once\n\n#include \"${target}\"\n")
    if(path MATCHES "^worker/")
      string(APPEND text "#include \"common/compression/bit_counts.h\"\n")
    endif()
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/forwarding/${path} CONTENT "${text}")
    cmake_path(GET path PARENT_PATH folder)
    install(FILES ${PROJECT_BINARY_DIR}/forwarding/${path} DESTINATION include/gradwire/${folder})
  endforeach()
endfunction()

gradwire_forward(common/base/buffer_pool.h common/io/reuse.h)
gradwire_forward(gradwire/compression.h common/compression/options.h common/compression/recipe.h)
gradwire_forward(gradwire/exchange.h worker/client/exchange.h worker/client/round.h)
gradwire_forward(gradwire/experience.h
  common/experience/collate.h common/experience/split.h common/experience/value.h)
gradwire_forward(gradwire/group.h worker/client/group.h)
gradwire_forward(gradwire/group_options.h worker/client/options.h)
gradwire_forward(gradwire/neighbor_mixer.h worker/client/neighbor_mixer.h)
gradwire_forward(gradwire/replay.h worker/client/replay_buffer.h)
gradwire_forward(gradwire/sinkhorn.h common/sinkhorn/options.h)
gradwire_forward(gradwire/stats.h worker/client/stats.h)
gradwire_forward(gradwire/tensor.h common/tensor/layout.h common/tensor/view.h)
gradwire_forward(gradwire/timesteps.h common/timesteps/timestep_sampler.h)
gradwire_forward(gradwire/topology.h common/topology/diffusion.h common/topology/graph.h)
gradwire_forward(gradwire/torch/neighbors.h worker/torch/neighbors.h)
gradwire_forward(gradwire/torch/optimizer.h worker/torch/gradwire.h)
gradwire_forward(gradwire/torch/replay.h worker/torch/replay.h)
gradwire_forward(gradwire/torch/routing.h worker/torch/routing.h)
gradwire_forward(gradwire/training.h worker/client/replica.h)
