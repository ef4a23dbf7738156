"""One tensor of 2.24 GB goes up, trains a round and comes down again. Needs 18 GB of memory."""

import json

from bench.report import PROGRAMS, header, row


def run(cluster):
    server = cluster.server()
    load = cluster.spawn([PROGRAMS / "load_bench", "large", server.address]).succeeds(1800)
    up, down = map(json.loads, load.stdout.splitlines())
    header("Direction", "Bytes", "Seconds", "Weights hash")
    for name, result in (("up", up), ("down", down)):
        row(name, f"{result['bytes']:,}", f"{result['seconds']:.1f}", result["sha256"][:12])
    yield "over 2 GiB travel each way", min(up["bytes"], down["bytes"]) > 2**31
    yield "both workers hold round 1", up["sha256"] == down["sha256"] and down["round"] == 1
