"""examples/finetune.py with its defaults, on two workers. Downloads transformers and the model."""

import json

from bench.peers import python_with
from bench.report import BUILD, header, row
from tests.support.cluster import torchrun


def run(cluster):
    python = python_with("transformers")

    def finetune(method, *flags):
        server = cluster.server(lease_seconds=60)
        script = BUILD.parent / "examples" / "finetune.py"
        ranks = torchrun(server, 2, script, "--method", method, *flags, python=python)
        report = json.loads(ranks.succeeds(7200).stdout.splitlines()[-1])
        server.stop()
        return report

    alone = finetune("alone", "--steps", "3")
    print(f"The held-out loss starts at {alone['loss_before']:.3f}.\n")
    titles = "Share of dense's gain", "MB up", "MB down", "× fewer bytes", "Extra memory, × model"
    header("Method", "Held-out loss", *titles)
    dense = finetune("dense")
    for method in ("dense", "auto", "stc", "local"):
        report = dense if method == "dense" else finetune(method)
        gain, dense_gain = (r["loss_before"] - r["loss_after"] for r in (report, dense))
        fewer = min(dense[key] / report[key] for key in ("bytes_up", "bytes_down"))
        memory = (report["peak_memory_bytes"] - alone["peak_memory_bytes"]) / report["model_bytes"]
        megabytes = (f"{report[key] / 1e6:,.0f}" for key in ("bytes_up", "bytes_down"))
        share = gain / dense_gain
        row(
            method,
            f"{report['loss_after']:.3f}",
            f"{share:.0%}",
            *megabytes,
            f"{fewer:.0f}",
            f"{memory:.2f}",
        )
        most_memory, ratio = (3, 1000) if method == "auto" else (2.5, 300)
        yield f"{method} within {most_memory}× the model in extra memory", memory <= most_memory
        if method != "dense":
            yield f"{method} gains 90% at {ratio}× fewer bytes", share >= 0.9 and fewer >= ratio
