"""The model, data and optimizer that every contestant of link.py uses."""

import itertools

import torch

from tests.support.datasets import fashion_mnist

BATCH = 64


def load(rank):
    """This rank's half of the training set, and of the test set."""
    arrays = {name: torch.from_numpy(array) for name, array in fashion_mnist().items()}
    sample = arrays["train-images"][:5000].float()
    return [
        (
            (arrays[f"{part}-images"][rank::2].flatten(1) - sample.mean()) / sample.std(),
            arrays[f"{part}-labels"][rank::2].long(),
        )
        for part in ("train", "test")
    ]


class Trainer:
    """SGD on a 784-1024-1024-10 network, whose rate falls to 0 over `steps`."""

    def __init__(self, rank, data, rate, momentum, steps):
        torch.manual_seed(0)
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        layers = linear(784, 1024), relu(), linear(1024, 1024), relu(), linear(1024, 10)
        self.model = self.forward = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.SGD(self.model.parameters(), rate, momentum)
        self.rate, self.steps, self.done = rate, steps, 0
        self.images, self.labels = data
        order = torch.Generator().manual_seed(rank)
        self.batches = itertools.chain.from_iterable(
            torch.randperm(len(self.labels), generator=order).split(BATCH)[:-1]
            for _ in itertools.count()
        )

    def step(self):
        rows = next(self.batches)
        self.optimizer.param_groups[0]["lr"] = self.rate * max(0, 1 - self.done / self.steps)
        self.optimizer.zero_grad()
        logits = self.forward(self.images[rows])
        torch.nn.functional.cross_entropy(logits, self.labels[rows]).backward()
        self.optimizer.step()
        self.done += 1
