"""ErrorFeedback.encode from Python on 25 million floats of several kinds, against plain passes."""

import itertools

import torch

import gradwire
from bench.report import header, median_milliseconds, row
from tests.support.datasets import fashion_mnist

SIZE = 25_000_000


def real_gradients():
    """Of a hidden layer of 5,000 by 5,000, on successive batches of Fashion-MNIST."""
    arrays = fashion_mnist(train=192, test=1)
    images = torch.from_numpy(arrays["train-images"]).flatten(1) / 255
    labels = torch.from_numpy(arrays["train-labels"]).long()
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    net = torch.nn.Sequential(
        linear(784, 5000), relu(), linear(5000, 5000), relu(), linear(5000, 10)
    )
    for inputs, targets in zip(images.split(64), labels.split(64), strict=True):
        loss = torch.nn.functional.cross_entropy(net(inputs), targets)
        yield torch.autograd.grad(loss, net[2].weight)[0].flatten()


def three_of(make):
    return lambda: (make(torch.randn(SIZE)) for _ in range(3))


KINDS = {
    "Gaussian": three_of(lambda x: x),
    "heavy-tailed": three_of(lambda x: x / torch.randn(SIZE).abs().clamp(min=1e-9)),
    "two scales": three_of(lambda x: torch.cat([1000 * x[: SIZE // 50], x[SIZE // 50 :]])),
    "99% zeros": three_of(lambda x: x * (torch.rand(SIZE) < 0.01)),
    "real gradients": real_gradients,
}


def encoder(compressor, turns, threads=1):
    feedback = gradwire.ErrorFeedback(compressor, like=next(turns))

    def encode():
        torch.set_num_threads(threads)
        data = feedback.encode(next(turns))
        torch.set_num_threads(1)
        return data

    return encode


def run(cluster):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    stc, total = gradwire.STC(0.001), torch.zeros(SIZE)
    titles = "stc, ms", "× one add", "With 2 threads, ms", "signs, ms", "× one read"
    header("Tensor", *titles)
    for kind, make in KINDS.items():
        updates = list(make())
        one, two = (encoder(stc, itertools.cycle(updates), threads) for threads in (1, 2))
        yield f"{kind}: the same bytes from two threads", all(one() == two() for _ in range(3))
        turns = itertools.cycle(updates)
        passes = [
            lambda turns=turns: total.add_(next(turns)),
            lambda turns=turns: next(turns).sum(),
        ]
        add, read, sparse, parallel, signs = median_milliseconds(
            [*passes, one, two, encoder(gradwire.SignSGD(), turns)], 15
        )
        times = f"{sparse:.1f}", f"{sparse / add:.2f}", f"{parallel:.1f}", f"{signs:.1f}"
        row(kind, *times, f"{signs / read:.2f}")
        yield f"{kind}: stc within 2× one add", sparse <= 2 * add
        yield f"{kind}: signs within 1.5× one read", signs <= 1.5 * read
    print(f"\nOne in-place add takes {add:.1f} ms, and one read (a sum) {read:.1f} ms.")
