"""784-1024-1024-10 on Fashion-MNIST over shaped links: two workers, batch 64, one thread each."""

import functools
import statistics
from typing import NamedTuple

from bench.link_site import Site
from bench.peers import new_figure, python_with, save_figure
from bench.report import header, row

TARGET = 0.87
SPEEDS = [None, 1000, 100, 10]
LINKS = ["unshaped", "1 Gbit/s", "100 Mbit/s", "10 Mbit/s", "100 Mbit/s, 40 ms"]
DELAYED, AT_100, AT_10 = 4, 2, 3
# Lengths of a run, and learning rates. The search starts in the middle of each.
LENGTHS = [512, 640, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096]
RATES = [0.0125, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6]
MODEL_BITS = 32 * 1_863_690

STC = {"kind": "gradwire", "density": 0.0025, "momentum": 0, "fused": True}
LOCAL_STC = {"kind": "gradwire", "density": 0.03, "period": 32}
UNFUSED = "gradwire STC, not fused"  # It is only timed.
METHODS = {
    "gradwire STC": STC,
    UNFUSED: STC | {"fused": False},
    "gradwire STC, overlap": STC | {"overlap": True},
    "gradwire STC 0.03, 32 local steps": LOCAL_STC,
    "DDP": {"kind": "ddp"},
    "DDP, fp16": {"kind": "fp16"},
    "PowerSGD, rank 1": {"kind": "powersgd", "rank": 1},
    "PowerSGD, rank 4": {"kind": "powersgd", "rank": 4},
    "local SGD, 32 steps": {"kind": "local", "period": 32},
    "local SGD, 256 steps": {"kind": "local", "period": 256},
}
ALONE, CPP, FLOWER = "no communication", "gradwire STC, from C++", "Flower FedAvg, 256 steps"
# These take the same steps as another method, up to rounding.
TUNED_AS = {
    UNFUSED: "gradwire STC",
    "DDP, fp16": "DDP",
    FLOWER: "local SGD, 256 steps",
}
TURNS = 5


class Tuned(NamedTuple):
    rate: float
    steps: int | None  # None if no length was enough.
    accuracy: float  # After 512 steps.


def tune(site, method):
    """Climbs to the best rate for 512 steps, then finds the shortest run that is good enough."""
    accuracy = functools.cache(lambda rate, steps: site.train(method, rate, steps)[1])
    place = RATES.index(0.05 if method.get("momentum", 0.9) else 0.2)
    for direction in (1, -1):
        while 0 <= place + direction < len(RATES) and (
            accuracy(RATES[place + direction], 512) > accuracy(RATES[place], 512)
        ):
            place += direction
    rate = RATES[place]
    lengths = [length for length in LENGTHS if length % method.get("period", 1) == 0]
    steps = next((n for n in lengths if n >= 1024 and accuracy(rate, n) >= TARGET), None)
    if steps == 1024:
        for shorter in reversed(lengths[: lengths.index(1024)]):
            if accuracy(rate, shorter) < TARGET:
                break
            steps = shorter
    return Tuned(rate, steps, accuracy(rate, 512))


def time_everything(near, far, tuned):
    """For each method and link: seconds, bytes sent and bytes received, for one step."""
    flower = python_with("flwr==1.42.0")

    def time_on(name, site, speeds):
        if name == FLOWER:
            return [site.time_flower(flower, 256, megabits) for megabits in speeds]
        if name == CPP:
            return [site.time_cpp(megabits, 400 if site is near else 100) for megabits in speeds]
        method = METHODS.get(name, {"kind": "alone", "momentum": 0})
        return site.time_steps(method, tuned.get(name, tuned["DDP"]).rate / 4, speeds)

    steps = {
        name: time_on(name, near, SPEEDS) + time_on(name, far, [100])
        for name in (ALONE, *METHODS, FLOWER, CPP)
    }
    # The targets are ratios at 100 Mbit/s, so a slow spell of the machine must hit all alike.
    turns = {name: [links[AT_100]] for name, links in steps.items() if links[AT_100][0] < 0.1}
    for _ in range(TURNS - 1):
        for name, figures in turns.items():
            figures += time_on(name, near, [100])
    for name, figures in turns.items():
        steps[name][AT_100] = statistics.median_low(figures)
    return steps


def measure(cluster):
    with Site(cluster) as near, Site(cluster, round_trip_seconds=0.04) as far:
        header("Method", "Best rate", "Accuracy after 512 steps", f"Steps to {TARGET}")
        tuned = {}
        for name, method in METHODS.items():
            if name not in TUNED_AS:
                tuned[name] = tune(near, method)
                row(name, tuned[name].rate, f"{tuned[name].accuracy:.4f}", tuned[name].steps)
        tuned |= {name: tuned[other] for name, other in TUNED_AS.items()}
        steps = time_everything(near, far, tuned)
        print("\nWhole runs on a shaped link, to check the products below:\n")
        for name in ("gradwire STC", "gradwire STC 0.03, 32 local steps"):
            seconds, accuracy = near.train(METHODS[name], *tuned[name][:2], megabits=10)
            print(f"- {name} at 10 Mbit/s took {seconds:.1f} s, and reached {accuracy:.4f}.")
    return tuned, steps


def plot(seconds):
    figure, axes = new_figure(3, width=10, sharey=True)
    names = sorted(seconds, key=lambda name: -seconds[name][AT_100])
    colours = ["#1a7fd4" if name.startswith("gradwire") else "#999999" for name in names]
    for axis, link in zip(axes, (AT_10, AT_100, 1), strict=True):
        bars = axis.barh(names, [seconds[name][link] for name in names], color=colours, log=True)
        axis.bar_label(bars, [f"{seconds[name][link]:,.0f}" for name in names], padding=2)
        axis.set(title=LINKS[link], xlim=(1, 40_000), xlabel=f"seconds to {TARGET} accuracy")
    save_figure(figure, "link.png")


def run(cluster):
    tuned, steps = measure(cluster)
    print("\nMilliseconds a step; and one worker's bytes a step at 100 Mbit/s:\n")
    header("Method", *LINKS, "Bytes sent", "Bytes received")
    for name, links in steps.items():
        times = (f"{1000 * link[0]:,.1f}" for link in links)
        row(name, *times, *(f"{count:,.0f}" for count in links[AT_100][1:]))
    seconds = {
        name: [found.steps * link[0] for link in steps[name]]
        for name, found in tuned.items()
        if found.steps and name != UNFUSED
    }
    print(f"\nSeconds to {TARGET}, as steps times the time of one:\n")
    header("Method", *LINKS)
    for name, links in seconds.items():
        row(name, *(f"{time:,.1f}" for time in links))
    plot(seconds)

    def step(name, link=AT_100):
        return steps[name][link][0]

    print("\nAt 100 Mbit/s:\n")
    header(
        "STC from", "× faster than DDP", "× PowerSGD's speed", "× no communication", "× fewer bytes"
    )
    alone = step(ALONE)
    for name, language in (("gradwire STC", "Python"), (CPP, "C++")):
        ddp, power = (step(peer) / step(name) for peer in ("DDP", "PowerSGD, rank 1"))
        fewer = steps["PowerSGD, rank 1"][AT_100][1] / steps[name][AT_100][1]
        row(language, f"{ddp:.0f}", f"{power:.2f}", f"{step(name) / alone:.2f}", f"{fewer:.1f}")
        yield f"{language} 35× faster than DDP", ddp >= 35
        yield f"{language} 1.4× faster than PowerSGD", power >= 1.4
        yield f"{language} within 1.5× of no communication", step(name) <= 1.5 * alone
        yield f"{language} 4× fewer bytes than PowerSGD", fewer >= 4
    for link in (AT_10, AT_100):
        first = min(seconds, key=lambda name, link=link: seconds[name][link])
        yield f"first to {TARGET} at {LINKS[link]}", first.startswith("gradwire")

    cost = step("gradwire STC", 0) - step(ALONE, 0)
    print(
        f"\nSTC adds {1000 * cost:.1f} ms to a step. A dense exchange that took no processor time"
    )
    print(f"would take as long at {MODEL_BITS / cost / 1e9:.0f} Gbit/s.")
    plain, compute = step("gradwire STC", DELAYED), step(ALONE, DELAYED)
    saved = plain - step("gradwire STC, overlap", DELAYED)
    print(f"At 40 ms, overlap saves {1000 * saved:.1f} ms a step; compute is {1000 * compute:.1f}.")
    yield "overlap hides 80% of the shorter part", saved >= 0.8 * min(compute, plain - compute)
