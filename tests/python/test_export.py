"""An export loads strictly into the user's unwrapped class, and gives the same outputs."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gradwire
from tests.python.models import noise
from tests.python.programs import ScheduleFree


class Scaled(nn.Module):
    """It has state of every kind that rounds do not carry."""

    def __init__(self):
        super().__init__()
        self.register_buffer("most", torch.tensor(-torch.inf))
        self.register_buffer("scales", torch.ones(1))
        self.register_buffer("late", None)
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.calls = 0

    def forward(self, inputs):
        if self.training:
            self.most = torch.maximum(self.most, inputs.detach().max())
            self.scales, self.calls = inputs.detach().std(0), self.calls + 1
        return inputs * self.scales / self.most + self.calls / 100

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)

    def _load_from_state_dict(self, state, prefix, *more):
        self.scales = torch.empty_like(state[prefix + "scales"])
        super()._load_from_state_dict(state, prefix, *more)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.tied = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.scaled, self.head = Scaled(), nn.Linear(4, 2)
        self.phase = nn.Parameter(torch.randn(2, dtype=torch.complex64))
        self.register_buffer("order", torch.randperm(4).to(torch.int8))
        self.register_buffer("used", torch.rand(4) < 2)

    def forward(self, inputs):
        hidden = self.tied(self.norm(self.first(inputs)))[:, self.order.long()] * self.used
        return (self.head(self.scaled(hidden)) * self.phase).real


def one(net, wrap):
    return net, [wrap(torch.optim.AdamW(net.parameters()), net)]


def wrapped(net, wrap):
    net.head = checkpoint_wrapper(torch.compile(net.head, backend="eager"))
    return one(torch.compile(nn.DataParallel(net), backend="eager"), wrap)


def two(net, wrap, head_alone=False):
    rest = [p for name, p in net.named_parameters() if not name.startswith("head")]
    of_head = torch.optim.SGD(net.head.parameters(), 0.1)
    return net, [
        wrap(of_head, net.head if head_alone else net, name="head"),
        wrap(torch.optim.AdamW(rest), net, name="rest"),
    ]


def with_sequence(net, wrap):
    real = [parameter for parameter in net.parameters() if not parameter.is_complex()]
    return net, [wrap(ScheduleFree(real), net)]


PROGRAMS = [one, wrapped, two, lambda *given: two(*given, head_alone=True), with_sequence]


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_export_is_the_model(server, tmp_path, program):
    with gradwire.connect(server.address, "test", 0, 1) as group:

        def wrap(inner, model, **options):
            return gradwire.DistributedOptimizer(inner, model, group, **options)

        model, optimizers = program(Net(), wrap)
        with torch.compiler.set_stance("force_eager"):
            for step in range(11):
                model.zero_grad()
                model(noise(step, 16, 4)).square().mean().backward()
                for optimizer in optimizers:
                    optimizer.step()
            for optimizer in optimizers:
                optimizer.finish()
            expected = model.eval()(noise(99, 16, 4))
    server.jobs("export", "test", tmp_path / "model").succeeds()
    plain, state = Net(), load_file(tmp_path / "model")
    plain.load_state_dict(state, strict=True)
    assert state["order"].dtype == torch.int8
    assert torch.equal(plain.eval()(noise(99, 16, 4)), expected)


def test_two_models_are_not_merged(server, tmp_path):
    with gradwire.connect(server.address, "test", 0, 1) as group:
        for name in ("critic", "generator"):
            net = nn.Linear(2, 2)
            inner = torch.optim.SGD(net.parameters())
            gradwire.DistributedOptimizer(inner, net, group, name=name).finish()
    export = ["export", "test", tmp_path / "model"]
    server.jobs(*export).fails_with("give --exchange critic or generator", status=2)
    server.jobs(*export, "--exchange", "generator").succeeds()
    assert torch.equal(load_file(tmp_path / "model")["weight"], net.weight)


def test_an_export_asks_a_running_job_for_buffers_that_a_ratio_holds_back(server, tmp_path):
    net = nn.Sequential(nn.BatchNorm1d(4096), nn.Linear(4096, 1))
    with gradwire.connect(server.address, "test", 0, 1) as group:
        inner = torch.optim.SGD(net.parameters(), 1e-6)
        optimizer = gradwire.DistributedOptimizer(inner, net, group, recipe=gradwire.Auto(1000))
        export = None
        while export is None or export.running:
            net(5 + noise(0, 4, 4096)).sum().backward()
            optimizer.step()
            if export is None and optimizer.round >= 3:
                export = server.jobs("export", "test", tmp_path / "model")
    assert not export.succeeds().stderr
    assert load_file(tmp_path / "model")["0.running_mean"].mean() > 4
