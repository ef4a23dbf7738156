"""examples/lora_trainer.py at two sites, each on a link of 10 Mbit/s with 80 ms of round trip."""

import json
import tempfile

from bench.peers import FRAMEWORKS, python_with
from bench.report import header, row
from tests.support.cluster import site_program
from tests.support.link import Link


def run(cluster):
    python = python_with(*FRAMEWORKS)

    def train(sites, *flags):
        server = cluster.server(lease_seconds=60)
        with (
            tempfile.TemporaryDirectory() as folder,
            Link(server, mbit=10, round_trip=0.08) as first,
            Link(server, mbit=10, round_trip=0.08) as second,
        ):
            arguments = python, "examples.lora_trainer"
            programs = [
                site_program(
                    server,
                    rank,
                    sites,
                    *arguments,
                    f"{folder}/{rank}",
                    *flags,
                    address=link.address,
                )
                for rank, link in enumerate([first, second][:sites])
            ]
            return [json.loads(p.succeeds(3600).stdout.splitlines()[-1]) for p in programs]

    reports = {
        "dense": train(2, "--dense"),
        "Auto()": train(2),
        "one site alone": train(1, "--dense"),
    }
    gains = {name: own[0]["loss_before"] - own[0]["loss_after"] for name, own in reports.items()}
    print(f"The held-out loss starts at {reports['dense'][0]['loss_before']:.3f}.\n")
    header(
        "Method",
        "Held-out loss",
        "Share of dense's gain",
        "Start, × the adapter",
        "MB up in rounds",
        "MB of memory for wrapping",
    )
    for name, own in reports.items():
        start = max(site["first_bytes_up"] / site["adapter_bytes"] for site in own)
        memory = max(s["peak_bytes_after_wrapping"] - s["peak_bytes_before_wrapping"] for s in own)
        sent = max(site["round_bytes_up"] for site in own)
        row(
            name,
            f"{own[0]['loss_after']:.3f}",
            f"{gains[name] / gains['dense']:.0%}",
            f"{start:.2f}",
            f"{sent / 1e6:.1f}",
            f"{memory / 1e6:.0f}",
        )
        yield f"{name} starts with at most 1.1× the adapter", start <= 1.1
    yield "Auto gains 90% of what dense does", gains["Auto()"] >= 0.9 * gains["dense"]
    yield "Auto gains more than one site alone", gains["Auto()"] > gains["one site alone"]
