"""The processes of link.py on one network: a server, two Python workers, and others on demand."""

import json
import statistics
import subprocess
import sys

from bench.network import DEVICE, SERVER, Network, interface_bytes
from tests.support.cluster import clean_environment, wait_until

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class Site:
    def __init__(self, cluster, round_trip_seconds=0, env=None):
        """`env` can choose another release of gradwire."""
        self.env = ONE_THREAD | (env or {})
        self.cluster, self.network = cluster, Network(cluster, round_trip_seconds)
        options = {"listen": f"{SERVER}:7070", "insecure": True, "idle_seconds": 1}
        cluster.server(wrapper=self.network.server.enter, env=env, **options)
        self.workers = [
            subprocess.Popen(
                [*namespace.enter, sys.executable, "-m", "bench.link_worker", str(rank)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=clean_environment(GLOO_SOCKET_IFNAME=DEVICE, **self.env),
            )
            for rank, namespace in enumerate(self.network.workers)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for worker in self.workers:
            worker.kill()
            worker.communicate()

    def call(self, name, **arguments):
        for worker in self.workers:
            print(json.dumps([name, arguments]), file=worker.stdin, flush=True)
        return [json.loads(worker.stdout.readline()) for worker in self.workers]

    def train(self, method, rate, steps, megabits=None):
        """The seconds that a whole run takes, and its accuracy. Setting up is not shaped."""
        self.network.shape(None)
        self.call("start", rate=rate, steps=steps, **method)
        self.network.shape(megabits)
        results = self.call("finish", steps=steps)
        if None in results:
            return None, 0
        return results[0][0], statistics.mean(accuracy for _, accuracy in results)

    def time_steps(self, method, rate, speeds):
        """For each speed: seconds, bytes sent and bytes received, for each step."""
        period = method.get("period", 1)
        self.network.shape(None)
        self.call("start", rate=rate, steps=10**6, **method)
        self.call("advance", steps=max(period, 32))
        results = []
        for megabits in speeds:
            self.network.shape(megabits)
            first = self.call("advance", steps=max(period, 2))[0]
            if first[0] * max(period, 2) > 3:
                results.append(first)
                continue
            steps = period * max(1, round(min(60, 0.7 / first[0]) / period))
            # With overlap, the wait for each run's last round must not weigh much.
            steps = max(steps, 25 * period) if method.get("overlap") else steps
            results.append(sorted(self.call("advance", steps=steps)[0] for _ in range(3))[1])
        return results

    def time_cpp(self, megabits, rounds):
        """As time_steps, for the second of two gradwire-workers, which downloads no weights."""
        job = f"cpp-{len(self.cluster.processes)}"
        summary = self.cluster.folder / f"{job}.json"
        command = ["gradwire-worker", "train", "--server", f"{SERVER}:7070", "--job", job]
        command += ["--hidden=1024,1024", "--batch-size=64", "--lr=0.2", f"--rounds={rounds}"]
        command += ["--world-size=2"]
        self.network.shape(megabits)
        pid = self.network.workers[1].pid
        before = interface_bytes(pid)
        workers = [
            self.cluster.spawn([*namespace.enter, *command, f"--rank={rank}", *own], self.env)
            for rank, (namespace, own) in enumerate(
                zip(self.network.workers, [[], ["--summary", summary]], strict=True)
            )
        ]
        for worker in workers:
            worker.succeeds()
        moved = [
            (now - was) / rounds for was, now in zip(before, interface_bytes(pid), strict=True)
        ]
        return [json.loads(summary.read_text())["train_seconds"] / rounds, *moved]

    def time_flower(self, python, period, megabits):
        self.network.shape(megabits)
        command = [python, "-m", "bench.link_flower"]
        quiet = ONE_THREAD | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
        server = self.cluster.spawn([*self.network.server.enter, *command, "server", 2], quiet)
        wait_until(lambda: "INIT" in server.stderr or not server.running)
        clients = [
            self.cluster.spawn([*namespace.enter, *command, rank, period], quiet)
            for rank, namespace in enumerate(self.network.workers)
        ]
        printed = [client.succeeds(600).stdout for client in clients]
        server.succeeds()
        return json.loads(printed[0].splitlines()[-1])
