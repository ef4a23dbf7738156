"""Run by test_device.py on a simulated accelerator, or on a real one that the argument names.

It prints each scenario that it passed.
"""

import contextlib
import os
import sys

import torch

import gradwire
from gradwire import DGC, STC, Auto, Dense, SignSGD
from tests.python.models import noise

SCENARIOS = []
SHAPES = [(300, 200), (7,), (0,), ()]
WAYS = {
    "stc": {"compressor": STC(0.002), "local_steps": 3},
    "dgc": {"compressor": DGC(0.002, momentum=0.5, warmup_rounds=0), "local_steps": 3},
    "auto": {"recipe": Auto(ratio=1000), "local_steps": 3},
    "dense": {"compressor": Dense(), "local_steps": 3},
    "signs": {"compressor": SignSGD(), "local_steps": 3},
}


def scenario(function):
    SCENARIOS.append(function)
    return function


class Subtracts(torch.optim.Optimizer):
    """Its step has the same bits on every device."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().sub_(parameter.grad)


class Run:
    def __init__(self, group, name, device, way, **options):
        tensors = [noise(0, *shape).to(device) for shape in SHAPES]
        self.model = torch.nn.ParameterList(tensors)
        self.model.register_buffer("count", torch.zeros(2, dtype=torch.int32).to(device))
        inner = Subtracts(self.model.parameters(), {"lr": 0.01})
        self.optimizer = gradwire.DistributedOptimizer(
            inner, self.model, group, name=f"{name}-{way}", **WAYS[way], **options
        )

    def give_gradients(self, step):
        for parameter in self.model.parameters():
            parameter.grad = (noise(step + 1, *parameter.shape) / 100).to(parameter.device)
        self.model.count.add_(1)

    def train(self, steps, clamp=False):
        for step in steps:
            self.give_gradients(step)
            self.optimizer.step()
            if clamp:
                self.model[1].detach().clamp_(-0.5, 0.5)
        return self

    def finish(self):
        self.optimizer.finish()
        return [tensor.cpu().tolist() for tensor in self.model.state_dict().values()]


@scenario
def the_device_gives_the_bits_of_the_host(group, device, accelerator):
    for way in WAYS:
        expected = Run(group, "host", "cpu", way).train(range(14), clamp=True).finish()
        for offload in (False, True):
            run = Run(group, f"offload-{offload}", device, way, offload=offload)
            assert run.train(range(14), clamp=True).finish() == expected, (way, offload)


@scenario
def only_the_chosen_entries_cross_and_only_at_a_round(group, device, accelerator):
    for way in ("stc", "dgc", "auto") if accelerator else ():
        run = Run(group, "counted", device, way).train(range(6))
        crossed = []
        for step in range(6, 120):
            run.give_gradients(step)
            before = accelerator.crossed
            run.optimizer.step()
            crossed.append(accelerator.crossed - before)
        assert not any(crossed[0::3] + crossed[1::3]), way
        # An entry is an index and a value, 12 bytes, and it crosses up to six times in a round.
        density = run.optimizer.plan.density if way == "auto" else 0.002
        entries = density * run.model[0].numel() + len(SHAPES)
        assert 0 < min(crossed[2::3]) <= max(crossed[2::3]) < 6 * 12 * entries, way


@scenario
def offload_keeps_nothing_on_the_device(group, device, accelerator):
    for offload in (False, True):
        run = Run(group, f"offload-{offload}", device, "dgc", offload=offload).train(range(6))
        vectors = run.optimizer._rounds._store.pieces[0].vectors
        assert [vector.is_cpu for vector in vectors.values()] == [offload] * 3


@scenario
def a_checkpoint_moves_between_host_and_device(group, device, accelerator):
    for way in WAYS:
        expected = Run(group, "whole", "cpu", way).train(range(20)).finish()
        state = Run(group, "moved", "cpu", way).train(range(7)).optimizer.state_dict()
        for place, steps in ((device, range(7, 14)), ("cpu", range(14, 20))):
            run = Run(group, "moved", place, way)
            run.optimizer.load_state_dict(state)
            state = run.train(steps).optimizer.state_dict()
        assert run.finish() == expected, way


@scenario
def a_model_may_move_to_the_device_after_wrapping(group, device, accelerator):
    for way in WAYS:
        expected = Run(group, "stays", "cpu", way).train(range(14)).finish()
        run = Run(group, "moves", "cpu", way).train(range(4))
        for parameter in run.model.parameters():
            parameter.grad = None
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter.detach().to(device)))
        assert run.train(range(4, 14)).finish() == expected, way
        assert run.optimizer._rounds._store.pieces[0].vectors["published"].device == device


def main(real_device=None):
    if real_device:
        device, accelerator = torch.device(real_device, 0), None
    else:
        from tests.python.accelerator import DEVICE, Accelerator

        device, accelerator = DEVICE, Accelerator()
    for function in SCENARIOS:
        with (
            gradwire.connect(job=function.__name__) as group,
            accelerator or contextlib.nullcontext(),
        ):
            function(group, device, accelerator)
        os.write(1, f"passed {function.__name__}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
