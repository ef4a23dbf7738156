"""What a round of a transformer's 300 tensors costs the simulated accelerator, as lines of JSON.

The argument is the transformer's width. It uses only the public API, so a release can run it too.
"""

import json
import sys

import torch

import gradwire
from tests.python.accelerator import DEVICE, Accelerator
from tests.python.models import noise

WAYS = {
    "STC": {"compressor": gradwire.STC(0.002)},
    "DGC": {"compressor": gradwire.DGC(0.002, warmup_rounds=0)},
    "Auto": {"recipe": gradwire.Auto(ratio=1000), "local_steps": 1},
}


class Subtracts(torch.optim.Optimizer):
    """It has no state, and its operations are not counted."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.memory.sub_(parameter.grad.memory)


def costs(group, accelerator, width, way):
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    shapes = 25 * [*matrices, *((rows,) for rows, _ in matrices), *4 * [(width,)]]
    model = torch.nn.ParameterList([noise(0, *shape).to(DEVICE) for shape in shapes])
    for seed, parameter in enumerate(model):
        parameter.grad = (noise(seed, *parameter.shape) / 100).to(DEVICE)
    without = accelerator.held
    inner = Subtracts(model.parameters(), {"lr": 0.01})
    optimizer = gradwire.DistributedOptimizer(inner, model, group, name=way, **WAYS[way])
    for _ in range(4):
        accelerator.operations = accelerator.views = accelerator.waits = accelerator.peak = 0
        optimizer.step()
    weights = sum(parameter.numel() for parameter in model)
    counts = {name: getattr(accelerator, name) for name in ("operations", "views", "waits")}
    sizes = {name: (getattr(accelerator, name) - without) / weights for name in ("held", "peak")}
    return counts | sizes


def main(width):
    for way in WAYS:
        with gradwire.connect(None, way, 0, 1) as group, Accelerator() as accelerator:
            print(json.dumps({"way": way} | costs(group, accelerator, int(width), way)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
