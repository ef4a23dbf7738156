"""Optimizers and training loops of the kinds that people use."""

import copy

import torch
from torch import nn, optim

from tests.python.models import loss_on, noise, small_net


class MasterWeights(optim.Optimizer):
    """Steps a copy in a wider type, and rounds it into the parameter."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})

    def master_of(self, parameter):
        return self.state[parameter].setdefault("master", parameter.detach().double())

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.copy_(self.master_of(parameter).sub_(parameter.grad, alpha=group["lr"]))


class MastersInAList(MasterWeights):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.masters = [p.detach().double() for p in self.param_groups[0]["params"]]

    def master_of(self, parameter):
        pairs = zip(self.param_groups[0]["params"], self.masters, strict=True)
        return next(master for own, master in pairs if own is parameter)


class ScheduleFree(optim.Optimizer):
    """The parameter lies between a sequence of plain steps and its mean, which is the result."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                fast = self.state[parameter].setdefault("fast", parameter.detach().clone())
                mean = self.mean_of(parameter)
                fast.sub_(parameter.grad, alpha=group["lr"])
                parameter.copy_(mean.lerp(fast, 1 / group["steps"]).lerp(fast, 0.1))

    def mean_of(self, parameter):
        return parameter.detach().lerp(self.state[parameter]["fast"], -1 / 9)

    def means(self):
        return torch.cat([self.mean_of(p).flatten() for p in self.param_groups[0]["params"]])


class Lookahead(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.param_groups[0]["steps"] = 0

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for parameter in group["params"]:
            self.state[parameter].setdefault("slow", parameter.detach().clone())
        super().step()
        group["steps"] += 1
        for parameter in group["params"] if group["steps"] % 5 == 0 else ():
            parameter.copy_(self.state[parameter]["slow"].lerp_(parameter, 0.5))


class ClearsItsGradients(optim.SGD):
    def step(self):
        super().step()
        self.zero_grad()


def momentum_sgd(parameters):
    return optim.SGD(parameters, 0.05, momentum=0.5)


# A step of these is linear in the gradient, so ranks that split a batch equal one with all of it.
LINEAR_OPTIMIZERS = {
    "SGD": momentum_sgd,
    "ASGD": lambda p: optim.ASGD(p, 0.1, t0=3),
    "master weights": MasterWeights,
    "masters in a list": MastersInAList,
    "schedule-free": ScheduleFree,
    "Lookahead": Lookahead,
    "clears its gradients": lambda p: ClearsItsGradients(p, 0.1),
}
OPTIMIZERS = LINEAR_OPTIMIZERS | {
    name: lambda p, name=name: getattr(optim, name)(p, lr=0.01)
    for name in ("AdamW", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop")
}


class Program:
    """A plain loop. `wrap(optimizer, model, name)` is given each optimizer."""

    def __init__(self, wrap, make_optimizer=momentum_sgd, rank=0, ranks=1):
        self.model, self.part = self.make_model(), (rank, ranks)
        self.optimizers = self.make_optimizers(wrap, make_optimizer)
        self.after_wrapping()

    def make_model(self):
        return nn.ModuleDict({"net": small_net()})

    def make_optimizers(self, wrap, make):
        return [wrap(make(self.model.net.parameters()), self.model, "model")]

    def after_wrapping(self):
        pass

    def loss(self, step):
        return loss_on(self.model.net, step, *self.part)

    def between_steps(self, step):
        pass

    def train(self, steps):
        for step in steps:
            self.model.zero_grad()
            self.loss(step).backward()
            for optimizer in self.optimizers:
                optimizer.step()
            with torch.no_grad():
                self.between_steps(step)
        return self

    def finish(self):
        for optimizer in self.optimizers:
            getattr(optimizer, "finish", lambda: None)()
        return self

    def weights(self):
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}


class Clamped(Program):
    def between_steps(self, step):
        for parameter in self.model.parameters():
            parameter.data.clamp_(-0.2, 0.2)


class Pruned(Program):
    def between_steps(self, step):
        self.model.net[0].weight[::2] = 0


class UnitRows(Program):
    def between_steps(self, step):
        weight = self.model.net[2].weight
        weight.data = nn.functional.normalize(weight)


class DecayedByHand(Program):
    def between_steps(self, step):
        for parameter in self.model.parameters():
            parameter.mul_(0.98)


class LayerReset(Program):
    def between_steps(self, step):
        if step == 4:
            self.model.net[2].weight.copy_(noise(7, 3, 8))


class PretrainedAfterWrapping(Program):
    def after_wrapping(self):
        self.model.net.load_state_dict(small_net(seed=5).state_dict())


class Teacher(Program):
    def make_model(self):
        model = super().make_model()
        model["teacher"] = copy.deepcopy(model.net).requires_grad_(False)
        return model

    def between_steps(self, step):
        for slow, fast in zip(
            self.model.teacher.parameters(), self.model.net.parameters(), strict=True
        ):
            slow.lerp_(fast, 0.1)


class TwoOptimizers(Program):
    def make_optimizers(self, wrap, make):
        net = self.model.net
        return [wrap(make(net[n].parameters()), self.model, f"layer-{n}") for n in (0, 2)]


class OnlyLastOptimizerWrapped(Program):
    def make_optimizers(self, wrap, make):
        net = self.model.net
        return [make(net[0].parameters()), wrap(make(net[2].parameters()), self.model, "model")]


class Unfrozen(Program):
    def make_optimizers(self, wrap, make):
        self.model.net[0].requires_grad_(False)
        return [wrap(make(self.model.net[2].parameters()), self.model, "model")]

    def loss(self, step):
        if step >= 4 and len(self.optimizers[0].param_groups) == 1:
            layer = self.model.net[0].requires_grad_(True)
            self.optimizers[0].add_param_group({"params": layer.parameters()})
        return super().loss(step)


class Fourier(Program):
    """A complex parameter and a complex buffer."""

    def make_model(self):
        model = super().make_model()
        model.net[1].gain = nn.Parameter(torch.view_as_complex(noise(3, 4, 2)))
        model.net.register_buffer("phase", torch.view_as_complex(noise(4, 4, 2)))
        return model

    def loss(self, step):
        return (
            super().loss(step)
            + (self.model.net[1].gain - self.model.net.phase).abs().square().mean()
        )


PROGRAMS = [
    *(Clamped, Pruned, UnitRows, DecayedByHand, LayerReset, PretrainedAfterWrapping),
    *(Teacher, TwoOptimizers, OnlyLastOptimizerWrapped, Unfrozen, Fourier),
]
