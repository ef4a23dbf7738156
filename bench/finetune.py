"""examples/finetune.py on two workers, with tuned rates. Downloads transformers and the model."""

import functools
import json
import statistics

from bench.peers import python_with
from bench.report import BUILD, climb, header, row
from tests.support.cluster import torchrun

RATES = [5e-5, 1e-4, 2e-4, 4e-4, 8e-4, 1.6e-3]
SEEDS = (0, 1, 2)
# How many times fewer bytes than dense each is to send.
RATIOS = {"auto": 1000, "stc": 300, "local": 300}


def run(cluster):
    python = python_with("transformers")

    @functools.cache
    def finetune(method, rate, seed):
        server = cluster.server(lease_seconds=60)
        script = BUILD.parent / "examples" / "finetune.py"
        flags = "--method", method, "--lr", str(rate), "--seed", str(seed)
        ranks = torchrun(server, 2, script, *flags, python=python)
        report = json.loads(ranks.succeeds(7200).stdout.splitlines()[-1])
        server.stop()
        print(f"- {method}, rate {rate}, seed {seed}: {report['loss_after']:.3f}", flush=True)
        return report

    def tuned(method):
        rate = climb(lambda rate: finetune(method, rate, 0)["loss_after"], RATES, 2e-4)
        return rate, [finetune(method, rate, seed) for seed in SEEDS]

    def gain(reports):
        return statistics.mean(report["loss_before"] - report["loss_after"] for report in reports)

    def most(reports, *keys):
        return max(report[key] for report in reports for key in keys)

    runs = {method: tuned(method) for method in ("auto", "dense", "alone", "stc", "local")}
    dense, alone = runs["dense"][1], runs["alone"][1]
    print(f"\nThe held-out loss starts at {dense[0]['loss_before']:.3f}.\n")
    titles = "Share of dense's gain", "× fewer bytes", "Extra memory, × model"
    header("Method", "Best rate", "Held-out loss, seeds 0 to 2", *titles)
    for method, (rate, reports) in runs.items():
        share = gain(reports) / gain(dense)
        fewer = most(dense, "bytes_up") / most(reports, "bytes_up", "bytes_down")
        extra = most(reports, "peak_memory_bytes") - most(alone, "peak_memory_bytes")
        memory = extra / most(reports, "model_bytes")
        losses = ", ".join(f"{report['loss_after']:.3f}" for report in reports)
        costs = ("", "") if method == "alone" else (f"{fewer:,.0f}", f"{memory:.2f}")
        row(method, rate, losses, f"{share:.0%}", *costs)
        most_memory = 3 if method == "auto" else 2.5
        yield f"{method} within {most_memory}× the model in extra memory", memory <= most_memory
        if ratio := RATIOS.get(method):
            yield f"{method} gains 90% at {ratio}× fewer bytes", share >= 0.9 and fewer >= ratio
