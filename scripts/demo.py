"""Trains on Fashion-MNIST with one server and four workers, and reports the bits on the wire."""

import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

WORKERS = 4
WEIGHTS = Path(__file__).resolve().parent.parent / "build" / "demo.safetensors"


def die_with_parent() -> None:
    """Has Linux end the child even if this process is killed outright."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def start(
    stack: contextlib.ExitStack, command: list[str], stdout: int | None = None
) -> subprocess.Popen[str]:
    # In a process group of its own, so that Ctrl-C reaches only this script.
    process = subprocess.Popen(
        command, stdout=stdout, text=True, process_group=0, preexec_fn=die_with_parent
    )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def first_failure(workers: list[subprocess.Popen[str]]) -> int:
    """Waits until all workers have succeeded, giving 0, or one has failed, giving its status."""
    while True:
        statuses = [worker.poll() for worker in workers]
        if failed := [status for status in statuses if status]:
            return max(failed[0], 1)
        if None not in statuses:
            return 0
        time.sleep(0.05)


def total(metrics: str, name: str, **labels: str) -> float:
    return sum(
        float(line.split()[-1])
        for line in metrics.splitlines()
        if line.startswith(name + "{")
        and all(f'{label}="{value}"' in line for label, value in labels.items())
    )


def report(metrics: str, summaries: list[dict[str, object]]) -> int:
    hashes = {summary["weights_sha256"] for summary in summaries}
    if len(hashes) != 1:
        print("demo: the workers ended with different weights", file=sys.stderr)
        return 1
    print(f"\nTest accuracy {summaries[0]['test_accuracy']:.4f}, the same weights on all workers.")
    print(f"\n{'All workers':<12}{'bits on the wire':>20}{'as float32':>20}{'fewer':>10}")
    for direction in ("up", "down"):
        wire = total(metrics, "gradwire_wire_bits_total", direction=direction, kind="round")
        dense = total(metrics, "gradwire_dense_bits_total", direction=direction)
        print(f"{direction:<12}{wire:>20,.0f}{dense:>20,.0f}{dense / max(wire, 1):>9,.0f}x")
    other = sum(
        total(metrics, "gradwire_wire_bits_total", kind=kind) for kind in ("snapshot", "control")
    )
    print(f"\nThe first weights and the heartbeats took {other:,.0f} bits more.")
    return 0


def main(flags: list[str]) -> int:
    # These are meant for another server than the demo's own.
    for name in ("TOKEN", "TLS", "TLS_CA", "TLS_CERT", "TLS_KEY"):
        os.environ.pop(f"GRADWIRE_{name}", None)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server_command = ["gradwire-server", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        server = start(stack, [*server_command, "--no-state"], stdout=subprocess.PIPE)
        assert server.stdout is not None
        started = re.match(r"listening on (\S+), status at (\S+)", server.stdout.readline())
        if started is None:
            return 1
        address, page = started.groups()
        print(f"Training with {WORKERS} workers. Status page: {page}", flush=True)

        workers = []
        for rank in range(WORKERS):
            command = ["gradwire-worker", "train", "--server", address, "--job", "demo"]
            command += ["--rank", str(rank), "--world-size", str(WORKERS)]
            command += ["--summary", str(scratch / f"{rank}.json"), *flags]
            if rank > 0:
                command.append("--quiet")
            elif not any(flag.startswith("--save") for flag in flags):
                command += ["--save", str(WEIGHTS)]
            workers.append(start(stack, command))
        if status := first_failure(workers):
            return status
        summaries = [json.loads(path.read_text()) for path in scratch.glob("*.json")]
        if not summaries:  # The flags asked for help.
            return 0
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(page + "metrics", timeout=10) as response:
            return report(response.read().decode(), summaries)


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
