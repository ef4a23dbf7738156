"""Four workers train while the server is killed, workers are stopped and links are cut."""

import collections
import random
import signal
import time

from bench.report import header, row
from tests.support.cluster import agreed_hash
from tests.support.link import Link

DISTURBANCES = 500  # In each of the two runs.
ROUNDS = 3000


class Run:
    """A job whose workers keep checkpoints, and can be started again."""

    def __init__(self, cluster, where, job, count=4, **options):
        self.cluster, self.where, self.job, self.count = cluster, where, job, count
        self.options = options
        self.workers = [self.start(rank) for rank in range(count)]

    def start(self, rank):
        checkpoint = self.cluster.folder / f"{self.job}-{rank}"
        return self.cluster.worker(
            self.where, rank, self.count, job=self.job, checkpoint=checkpoint, **self.options
        )

    def restart(self, rank, number):
        self.workers[rank].signal(number)
        self.workers[rank].wait()
        self.workers[rank] = self.start(rank)

    def finish(self):
        return agreed_hash(self.workers)[:12], self.workers[0].summary()["test_accuracy"]


def disturb(server, link, run, chance):
    """Each disturbance falls at a random moment after training has gone on by a round."""

    def kill_server_twice():
        server.process.kill()
        starting = server.launch()
        time.sleep(chance.uniform(0, 0.05))
        starting.kill()
        server.start()

    def freeze_worker():
        worker = chance.choice(run.workers)
        worker.signal(signal.SIGSTOP)
        time.sleep(chance.uniform(0, 0.1))
        worker.signal(signal.SIGCONT)

    kinds = {
        "server killed": (25, lambda: (server.process.kill(), server.start())),
        "server killed, and again while it starts": (5, kill_server_twice),
        "worker stopped and resumed": (
            12,
            lambda: run.restart(chance.randrange(4), signal.SIGTERM),
        ),
        "worker frozen and thawed": (15, freeze_worker),
        "links cut": (42, link.cut),
        "links turned into black holes": (1, link.swallow),
    }
    drawn = chance.choices(list(kinds), [weight for weight, _ in kinds.values()], k=DISTURBANCES)
    for kind in drawn:
        server.await_round(server.round(run.job) + 1, run.job)
        time.sleep(chance.uniform(0, 0.02))
        assert server.round(run.job) < ROUNDS - 2, "training ended before the disturbances did"
        kinds[kind][1]()
    return collections.Counter(drawn)


def run(cluster):
    server = cluster.server(state_dir=cluster.folder / "state", lease_seconds=3)
    header("Run", "Test accuracy", "Weights hash")

    def report(name, job):
        digest, accuracy = job.finish()
        row(name, f"{accuracy:.4f}", digest)
        return digest

    counts, chance = collections.Counter(), random.Random(0)
    for name, options in {"plain": {}, "overlap": {"overlap": True}}.items():
        options = options | {"rounds": ROUNDS}
        usual = report(f"{name}, undisturbed", Run(cluster, server, f"calm-{name}", **options))
        with Link(server, round_trip=0.01) as link:
            job = Run(cluster, link, name, **options)
            counts += disturb(server, link, job, chance)
            link.round_trip = 0
            digest = report(f"{name}, {DISTURBANCES} disturbances", job)
        yield f"the {name} hash is the undisturbed one", digest == usual
    print("\n" + "; ".join(f"{kind}: {count}" for kind, count in counts.items()) + "\n")
    yield from lose_workers(cluster, server)


def lose_workers(cluster, server):
    header("600 rounds", "Test accuracy, seeds 0 to 2")
    accuracies = collections.defaultdict(list)
    for seed in range(3):
        for fate, victims in {"undisturbed": [], "one": [1], "all": range(4)}.items():
            job = Run(cluster, server, f"{fate}-{seed}", rounds=600, seed=seed)
            for round_number in (250, 450) if victims else ():
                server.await_round(round_number, job.job)
                for rank in victims:
                    job.restart(rank, signal.SIGKILL)
            accuracies[fate].append(job.finish()[1])
        for fate, number in (("gone", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
            job = Run(cluster, server, f"{fate}-{seed}", rounds=600, seed=seed, min_workers=3)
            server.await_round(250, job.job)
            job.workers.pop().signal(number)
            accuracies[fate].append(job.finish()[1])
    for fate, name in {
        "undisturbed": "undisturbed",
        "one": "`kill -9` of one worker at rounds 250 and 450",
        "all": "`kill -9` of all four at those rounds",
        "gone": "one killed for good at round 250, `--min-workers 3`",
        "frozen": "one frozen for good at round 250, `--min-workers 3`",
    }.items():
        row(name, ", ".join(f"{accuracy:.4f}" for accuracy in accuracies[fate]))
    for fate in ("one", "gone", "frozen"):
        lost = (sum(accuracies["undisturbed"]) - sum(accuracies[fate])) / 3
        yield f"within a point with a worker lost ({fate})", lost <= 0.01
