"""mlp on Fashion-MNIST: 4 worker processes, batch 32 each, 2,000 rounds, default settings."""

from bench.report import header, row
from tests.support.cluster import agreed_hash
from tests.support.targets import TARGETS, meets, reached


def run(cluster):
    server = cluster.server()
    header("Compressor", "Test accuracy, seeds 0 to 2", "× fewer bytes up", "× fewer bytes down")
    for compressor, target in TARGETS.items():
        runs = []
        for seed in range(3):
            job = f"{compressor}-{seed}"
            workers = cluster.workers(server, 4, job=job, compressor=compressor, seed=seed)
            agreed_hash(workers)
            runs.append(reached([worker.summary() for worker in workers]))
            yield f"{job} reaches {target}", meets(runs[-1], target)
        accuracies, up, down = zip(*runs, strict=True)
        listed = ", ".join(f"{accuracy:.4f}" for accuracy in accuracies)
        row(compressor, listed, f"{min(up):,.1f}", f"{min(down):,.1f}")
