"""examples/grpo.py: a learner and two actors, each on 10 Mbit/s and 80 ms. One actor is killed."""

import contextlib
import json
import statistics
import time

from bench.peers import python_with
from bench.report import header, row
from tests.support.cluster import site_program, wait_until
from tests.support.link import Link

KILLED_AT_STEP = 12


def lines_of(program):
    return [json.loads(line) for line in program.stdout.split("\n")[:-1]]


def run(cluster):
    python, server = python_with("transformers"), cluster.server(lease_seconds=30)
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(Link(server, mbit=10, round_trip=0.08)) for _ in range(3)]

        def start(rank):
            address = links[rank].address
            output = f"--output={cluster.folder / 'grpo'}"
            return site_program(server, rank, 3, python, "examples.grpo", output, address=address)

        began = time.monotonic()
        learner, steady, killed = map(start, range(3))
        wait_until(lambda: len(lines_of(learner)) >= KILLED_AT_STEP or not learner.running, 3600)
        killed.kill()
        programs = {"learner": learner, "actor": steady, "actor, after its restart": start(2)}
        lines = {name: lines_of(program.succeeds(3600)) for name, program in programs.items()}
        seconds = time.monotonic() - began

    *steps, table = lines["learner"]
    rewards = [step["reward"] for step in steps]
    fifths = [statistics.mean(rewards[i : i + 8]) for i in range(0, len(rewards), 8)]
    print("Mean reward, by eight steps:", ", ".join(f"{reward:.2f}" for reward in fifths))
    print(f"{seconds:.0f} s; {table['taken_groups']} groups taken, {table['stale_groups']} stale.")
    print(f"The last answer: {lines['actor'][-2]['text']!r}\n")
    header("Process", "Versions", "MB of whole versions", "MB of changes", "MB if each were whole")
    for name, (*_, last) in lines.items():
        sizes = (last[f"{kind}_bytes"] / 1e6 for kind in ("snapshot", "change", "whole"))
        row(name, last["versions"], *(f"{size:,.0f}" for size in sizes))
    yield "the reward doubles", fifths[-1] > 2 * fifths[0]
    yield "the killed actor acts again", len(lines["actor, after its restart"]) > 1
