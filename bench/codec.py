"""25 million Gaussian floats, one thread: check, residual add, exact selection and encoding."""

import json

from bench.report import PROGRAMS, header, row


def measure(cluster, *flags, programs=PROGRAMS):
    """The median milliseconds of each contestant."""
    # Interleaved repeats, so that a busy moment of the machine falls on all contestants alike.
    flags = ["format=json", "repetitions=5", "enable_random_interleaving", *flags]
    bench = cluster.spawn([programs / "codec_bench", *(f"--benchmark_{flag}" for flag in flags)])
    return {
        result["run_name"].split("/iterations")[0]: result["real_time"] / 1e6
        for result in json.loads(bench.succeeds(1800).stdout)["benchmarks"]
        if result.get("aggregate_name") == "median"
    }


def run(cluster):
    milliseconds = measure(cluster)
    add = milliseconds["InPlaceAdd"]
    print(f"One in-place add takes {add:.1f} ms.\n")
    header("Compressor", "Density", "gradwire, ms", "× one add", "LibTorch, ms", "× faster")
    for method in ("stc", "dgc"):
        for one_in in (100, 1000):
            ours, theirs = (
                milliseconds[f"{who}/{method}/{one_in}"] for who in ("Gradwire", "Torch")
            )
            cells = f"{ours:.1f}", f"{ours / add:.2f}", f"{theirs:.0f}", f"{theirs / ours:.0f}"
            row(method, 1 / one_in, *cells)
            yield f"{method} at {1 / one_in} within 1.5× one add", ours <= 1.5 * add
            yield f"{method} at {1 / one_in} 25× faster than LibTorch", theirs >= 25 * ours
