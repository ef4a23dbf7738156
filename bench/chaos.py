"""The default training run with 4 workers, while processes are killed and frozen."""

import random
import signal
import time

from bench.report import header, row
from tests.support.cluster import agreed_hash

KILLS = 100


def kill_server_at_random(server):
    """Four kills in five fall in training, and the others while the server starts and recovers."""
    chance = random.Random(0)
    for kill, round_number in enumerate(sorted(chance.sample(range(1, 1800), KILLS * 4 // 5))):
        server.await_round(round_number)
        time.sleep(chance.uniform(0, 0.01))
        assert server.round() < 2000, "training ended before the kills did"
        server.process.kill()
        if kill % 4 == 0:
            starting = server.launch()
            time.sleep(chance.uniform(0, 0.3))
            starting.kill()
        server.start()


def run(cluster):
    server = cluster.server(state_dir=cluster.folder / "state")
    header("Disturbance", "Test accuracy", "Weights hash")

    def finish(name, workers):
        digest = agreed_hash(workers)
        accuracy = workers[0].summary()["test_accuracy"]
        row(name, f"{accuracy:.4f}", digest[:12])
        return accuracy, digest

    usual_accuracy, usual_hash = finish("none", cluster.workers(server, 4, job="undisturbed"))
    workers = cluster.workers(server, 4)
    kill_server_at_random(server)
    _, digest = finish(f"server killed {KILLS} times", workers)
    yield "the hash after server kills is the undisturbed one", digest == usual_hash

    for fate, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
        *workers, victim = cluster.workers(server, 4, job=fate, min_workers=3)
        server.await_round(500, job=fate)
        victim.signal(number)
        accuracy, _ = finish(f"a worker {fate} at round 500, `--min-workers 3`", workers)
        yield f"within a point with a worker {fate}", accuracy >= usual_accuracy - 0.01
