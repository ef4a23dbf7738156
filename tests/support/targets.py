"""What each compressor must reach: mlp, four workers, 2,000 rounds, default settings."""

from typing import NamedTuple


class Target(NamedTuple):
    accuracy: float
    fewer_up: float  # Than float32, in whole round messages; after any warm-up.
    fewer_down: float


TARGETS = {
    "none": Target(0.878, 0.99, 0.99),
    "stc": Target(0.868, 1000, 1000),
    "dgc": Target(0.872, 600, 1),
    "signsgd": Target(0.872, 16, 16),
}


def reached(summaries):
    """The worst of the workers' figures."""

    def figures(summary):
        after_warmup = 1 - summary["warmup_rounds"] / summary["rounds"]
        bytes_up = summary["bytes_up"] - summary["warmup_bytes_up"]
        dense = summary["dense_bytes"]
        return (
            summary["test_accuracy"],
            dense * after_warmup / bytes_up,
            dense / summary["bytes_down"],
        )

    return Target(*map(min, zip(*map(figures, summaries), strict=True)))


def meets(figures, target):
    return all(figure >= least for figure, least in zip(figures, target, strict=True))
