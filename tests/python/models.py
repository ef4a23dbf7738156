"""A small model and its batches, the same on every thread and in every process."""

import torch

import gradwire


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def small_net(seed=0, dtype=torch.float32):
    net = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.copy_(noise(seed, *parameter.shape) / 3)
    return net.to(dtype)


def loss_on(net, step, rank=0, ranks=1):
    """On this rank's part of a batch of 16."""
    dtype = next(net.parameters()).dtype
    inputs, targets = (noise(step, 16, width).chunk(ranks)[rank].to(dtype) for width in (6, 3))
    return torch.nn.functional.mse_loss(net(inputs), targets)


def train(net, optimizer, steps, rank=0, ranks=1):
    for step in steps:
        optimizer.zero_grad()
        loss_on(net, step, rank, ranks).backward()
        optimizer.step()
    return flat(net)


def flat(model):
    return torch.cat([parameter.detach().reshape(-1) for parameter in model.parameters()])


class Vector:
    """One parameter under a DistributedOptimizer, whose steps take a given gradient."""

    def __init__(self, group, values, compressor=None, **options):
        self.model = torch.nn.ParameterList([values.clone()])
        inner = torch.optim.SGD(self.model.parameters(), lr=1)
        self.optimizer = gradwire.DistributedOptimizer(
            inner, self.model, group, compressor or gradwire.Dense(), **options
        )

    @property
    def values(self):
        return self.model[0].detach().clone()

    def step(self, gradient=1.0):
        self.model[0].grad = torch.zeros_like(self.model[0]) + gradient
        self.optimizer.step()
        return self
