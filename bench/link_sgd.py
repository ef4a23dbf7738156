"""Time to a target accuracy for `mlp` on Fashion-MNIST under SGD: four workers, on shaped links."""

import dataclasses

from bench import link, link_race

CONTEST = dataclasses.replace(
    link.CONTEST,
    name="link_sgd",
    task="mlp",
    goal="a test error of",
    target=0.133,
    step_seconds=0.008,
    lengths=[128 * n for n in (4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32)],
    tuning_length=640,
    rates=[0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8],
    first_rate=0.3,
)


def run(cluster):
    return link_race.run(cluster, CONTEST)
