"""Programs whose halves two releases run: tests/data/jobs-2 has a8798cb's first halves."""

import torch
from torch import nn

import gradwire
from tests.python.models import noise, small_net

# The options of the first half. The first gives what was the default then.
WAYS = {"usual": {}, "auto": {"recipe": gradwire.Auto(1), "local_steps": 2}}


class Program:
    def __init__(self, group, way):
        self.net = nn.Sequential(small_net(), nn.BatchNorm1d(3))
        self.net.register_buffer("bytes", torch.tensor([0, 7, 255], dtype=torch.uint8))
        self.net.register_buffer("mask", torch.tensor([True, False]))
        inner = torch.optim.SGD(self.net.parameters(), 0.1)
        self.optimizer = gradwire.DistributedOptimizer(inner, self.net, group, **WAYS[way])

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            (self.net(noise(step, 16, 6)) - noise(step, 16, 3)).square().mean().backward()
            self.optimizer.step()
        return self

    def first_half(self):
        self.train(range(7))
        return {"model": self.net.state_dict(), "optimizer": self.optimizer.state_dict()}

    def second_half(self, saved):
        self.net.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.train(range(7, 14)).optimizer.finish()
        return self.net.state_dict()
