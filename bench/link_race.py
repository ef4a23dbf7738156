"""Tunes methods for a task, and times their whole runs to its target on each link."""

import functools
import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from bench.link_site import Site
from bench.peers import python_with
from bench.plots import new_figure, save_figure
from bench.report import climb, header, row

SEEDS = (0, 1, 2)
LINKS = [(10, 0), (10, 80), (100, 0), (100, 80)]  # Mbit/s, and ms of round trip.
OURS = "gradwire Auto"
# A method is not run on a link where it must take this many times as long as ours.
HOPELESS = 3
TORCHFT = (
    "torchft==0.2.0",
    *(f"opentelemetry-{part}==1.39.*" for part in ("api", "sdk", "exporter-otlp-proto-http")),
)


@dataclass(frozen=True)
class Method:
    kind: str
    # Each link takes the fastest variant. The first is the one on which the rest is tuned.
    variants: list[dict] = field(default_factory=lambda: [{}])
    settings: dict[str, list] = field(default_factory=dict)
    # These share seldom and need longer runs, so they are tuned apart, on runs of twice the length.
    seldom_variants: list[dict] = field(default_factory=list)


@dataclass(frozen=True)
class Contest:
    name: str
    task: str
    goal: str
    target: float
    step_seconds: float
    lengths: list[int]  # Of a run, whose rate falls to zero at its end.
    tuning_length: int
    methods: dict[str, Method]
    rates: list[float]
    first_rate: float


class Entry(NamedTuple):
    """A variant with its tuned settings, and the shortest run in which seed 0 reached the goal."""

    variant: dict
    options: dict
    steps: int
    bytes: float


class Time(NamedTuple):
    seconds: float
    text: str


def describe(link):
    return f"{link[0]} Mbit/s, {link[1]} ms"


class Race:
    def __init__(self, contest, sites):
        self.contest, self.sites, self.outcomes = contest, sites, {}

    def train(self, link, options, steps, seed=0):
        """Without a link, it runs unshaped and without sleeps, and only the score counts."""
        link = LINKS[0] if link and options["kind"] == "alone" else link
        key = link, repr(sorted(options.items())), steps, seed
        if key not in self.outcomes:
            megabits, round_trip = link or (None, 0)
            self.outcomes[key] = self.sites[round_trip].train(
                megabits,
                task=self.contest.task,
                steps=steps,
                seed=seed,
                step_seconds=self.contest.step_seconds if link else 0,
                **options,
            )
        return self.outcomes[key]

    def tune(self, method, variant, steps, link=None):
        contest = self.contest
        options = {"kind": method.kind, "rate": contest.first_rate} | variant
        options |= {name: choices[0] for name, choices in method.settings.items()}

        def score(name, value):
            return self.train(link, options | {name: value}, steps).score

        for name, choices in (method.settings | {"rate": contest.rates}).items():
            options[name] = climb(functools.partial(score, name), choices, options[name])
        return options

    def shortest(self, options, guess, link=None):
        """None if no length is enough."""

        def enough(steps):
            return self.train(link, options, steps).score <= self.contest.target

        lengths = self.contest.lengths
        place = lengths.index(guess)
        while place > 0 and enough(lengths[place]) and enough(lengths[place - 1]):
            place -= 1
        return next((steps for steps in lengths[place:] if enough(steps)), None)

    def entries(self, method):
        yield from self.tuned_entries(method, method.variants, self.contest.tuning_length)
        if seldom := method.seldom_variants:
            yield from self.tuned_entries(method, seldom, 2 * self.contest.tuning_length)

    def tuned_entries(self, method, variants, steps):
        tuned = self.tune(method, variants[0], steps)
        for variant in variants:
            options = tuned | variant
            if found := self.shortest(options, steps):
                steps = found
                yield Entry(variant, options, steps, self.train(None, options, steps).bytes)

    def least_seconds(self, entry, link):
        """No run can be faster: its steps, its bytes on the link, and a round trip a round."""
        compute = entry.steps * self.contest.step_seconds
        if entry.options["kind"] == "alone":
            return compute
        rounds = entry.steps // entry.options.get("period", 1)
        network = 8 * entry.bytes / (1e6 * link[0]) + rounds * link[1] / 1000
        return max(compute, network) if entry.options.get("delay") else compute + network

    def estimate(self, entry, link):
        """From two short runs, for a method whose rounds are close together; else 0."""
        period = entry.options.get("period", 1)
        if period > 8 or entry.options["kind"] == "alone":
            return 0
        unit = max(4, period)
        first, second = (self.train(link, entry.options, n * unit).seconds for n in (1, 3))
        return first + (second - first) * (entry.steps - unit) / (2 * unit)

    def time_seeds(self, link, options, steps, label=""):
        """The median time of the shortest runs whose mean score reaches the target."""
        for length in self.contest.lengths[self.contest.lengths.index(steps) :]:
            outcomes = [self.train(link, options, length, seed) for seed in SEEDS]
            score = statistics.mean(outcome.score for outcome in outcomes)
            if score <= self.contest.target:
                seconds = statistics.median(outcome.seconds for outcome in outcomes)
                return Time(seconds, f"{seconds:.1f} ({length} steps{label}, {score:.3f})")
        return Time(math.inf, "never")

    def time_peer(self, entries, link, ours):
        if not entries:
            return Time(math.inf, "never")
        entries = sorted(entries, key=lambda entry: self.least_seconds(entry, link))
        if (least := self.least_seconds(entries[0], link)) > HOPELESS * ours:
            return Time(least, f"over {least:.0f}")
        best, best_seconds, timed = None, math.inf, False
        for entry in entries:
            if self.least_seconds(entry, link) >= best_seconds:
                break
            seconds = self.estimate(entry, link)
            whole = seconds <= HOPELESS * ours
            if whole:
                seconds = self.train(link, entry.options, entry.steps).seconds
            if seconds < best_seconds:
                best, best_seconds, timed = entry, seconds, whole
        label = "".join(f", {name} {value}" for name, value in best.variant.items())
        if not timed:
            return Time(best_seconds, f"about {best_seconds:.0f} ({best.steps} steps{label})")
        return self.time_seeds(link, best.options, best.steps, label)

    def time_ours(self):
        """What Auto chooses depends on the link, so each link has its own length."""
        options = self.tune(self.contest.methods[OURS], {}, self.contest.tuning_length, LINKS[0])
        print(f"- {OURS}: {options}", flush=True)
        times, steps = [], self.contest.tuning_length
        for link in LINKS:
            steps = self.shortest(options, steps, link) or self.contest.lengths[-1]
            times.append(self.time_seeds(link, options, steps))
        return times


def plot(contest, times):
    figure, axes = new_figure(len(LINKS), width=11, height=2.8, sharey=True)
    names = list(reversed(times))
    colours = ["#1a7fd4" if name == OURS else "#999999" for name in names]
    limit = 1.3 * HOPELESS * max(time.seconds for time in times[OURS])
    for column, axis in enumerate(axes):
        cells = [times[name][column] for name in names]
        bars = axis.barh(names, [min(cell.seconds, 0.75 * limit) for cell in cells], color=colours)
        axis.bar_label(bars, [cell.text.split(" (")[0] for cell in cells], padding=2)
        axis.set(title=describe(LINKS[column]), xlim=(0, limit))
        axis.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"seconds from connecting to {contest.goal} {contest.target}", size="medium")
    save_figure(figure, f"{contest.name}.png")


def run(cluster, contest):
    python = python_with(*TORCHFT)
    with Site(cluster, python=python) as near, Site(cluster, 0.08, python=python) as far:
        race = Race(contest, {0: near, 80: far})
        print("\nTuned settings, and the steps that seed 0 needs:\n")
        times = {OURS: race.time_ours()}
        for name, method in contest.methods.items():
            if name == OURS:
                continue
            entries = list(race.entries(method))
            for entry in entries:
                print(f"- {name}: {entry.options}, {entry.steps} steps", flush=True)
            times[name] = [
                race.time_peer(entries, link, ours.seconds)
                for link, ours in zip(LINKS, times[OURS], strict=True)
            ]
    print(f"\nSeconds from connecting to {contest.goal} {contest.target}:\n")
    header("Method", *map(describe, LINKS))
    for name, cells in times.items():
        row(name, *(cell.text for cell in cells))
    plot(contest, times)
    for column, link in enumerate(LINKS):
        best_peer = min(cells[column].seconds for name, cells in times.items() if name != OURS)
        yield f"first to the target at {describe(link)}", times[OURS][column].seconds < best_peer
