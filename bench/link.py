"""Time to a target loss for a transformer under AdamW: four workers, on shaped links."""

import statistics

from bench import link_race, texts
from bench.link_race import Contest, Method
from bench.link_site import Site

CONTEST = Contest(
    name="link",
    task="transformer",
    goal="a held-out loss of",
    target=2.0,
    step_seconds=0.025,
    lengths=[64 * n for n in (4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 18, 20, 24, 28)],
    tuning_length=384,
    methods={
        "gradwire Auto": Method("gradwire"),
        "one worker alone": Method("alone"),
        "DDP": Method("ddp", [{}, {"fp16": True}]),
        "PowerSGD": Method("ddp", [{"power_rank": rank} for rank in (8, 2)]),
        "local SGD": Method(
            "local",
            [{"period": period} for period in (16, 4, 8)],
            seldom_variants=[{"period": period} for period in (128, 64, 32)],
        ),
        "Streaming DiLoCo": Method(
            "diloco",
            [{"period": period, "delay": delay} for period in (16, 8) for delay in (0, 0.25)],
            {"outer": [(1, 0.3), (0.7, 0.6), (0.7, 0.9)]},
            [{"period": period, "delay": delay} for period in (64, 128, 32) for delay in (0.25, 0)],
        ),
    },
    rates=[0.001, 0.002, 0.003, 0.004, 0.006, 0.008, 0.012, 0.016],
    first_rate=0.004,
)


def cost_of_network(cluster):
    """Two workers, 2 million parameters, AdamW, 480 steps of 40 ms, on 10 Mbit/s with 80 ms."""
    run = {"task": "2M", "steps": 480, "rate": 0.001, "step_seconds": 0.04}
    with Site(cluster, 0.08, workers=2) as site:
        pairs = [
            [site.train(10, kind=kind, seed=seed, **run) for kind in ("gradwire", "alone")]
            for seed in link_race.SEEDS
        ]
    print(f"\n{cost_of_network.__doc__}\n")
    for ours, alone in pairs:
        print(
            f"- Auto took {ours.seconds:.2f} s to a test error of {ours.score:.3f}, and one worker",
            f"with no network {alone.seconds:.2f} s to {alone.score:.3f}.",
        )
    ratio = statistics.median(ours.seconds / alone.seconds for ours, alone in pairs)
    print(f"\nThe median ratio is {ratio:.3f}.")
    return ratio


def run(cluster):
    texts.bible()  # Now, because the workers' namespaces cannot download it.
    yield "within 1.1× of no network", cost_of_network(cluster) <= 1.1
    yield from link_race.run(cluster, CONTEST)
