"""A round of 300 tensors and 20 million weights on the simulated accelerator."""

import json
import sys

from bench.report import header, row
from tests.support import released


def run(cluster):
    released.build(released.RELEASE, "gradwire-server", "_native")
    header("Recipe", "Tree", "Operations", "Views", "Waits", "Bytes a weight", "At the peak")
    for tree, env in ((released.RELEASE, released.RELEASED), ("now", {})):
        place = {"GRADWIRE_SERVER": cluster.server(env=env).address}
        program = cluster.spawn(
            [sys.executable, "-m", "tests.python.device_costs", 256], env | place
        )
        for costs in map(json.loads, program.succeeds(1800).stdout.splitlines()):
            counts = (f"{costs[name]:,}" for name in ("operations", "views", "waits"))
            row(costs["way"], tree, *counts, f"{costs['held']:.1f}", f"{costs['peak']:.1f}")
            if not env:
                yield f"{costs['way']}: at most 300 operations", costs["operations"] <= 300
                yield f"{costs['way']}: at most 10 waits", costs["waits"] <= 10
