"""Under torchrun, for neighbors.py: the median milliseconds of an average on a ring."""

import json
import statistics
import time

import torch
import torch.distributed as dist

import gradwire


def with_gloo(tensor):
    rank, size = dist.get_rank(), dist.get_world_size()
    neighbours = [(rank - 1) % size, (rank + 1) % size]
    received = [torch.empty_like(tensor) for _ in neighbours]
    requests = [dist.irecv(*pair) for pair in zip(received, neighbours, strict=True)]
    for request in requests + [dist.isend(tensor, other) for other in neighbours]:
        request.wait()
    return received[0].add_(received[1]).add_(tensor).div_(3)


def main():
    dist.init_process_group("gloo")
    groups = [gradwire.connect(job=way or "direct", peer_address=way) for way in (None, "relay")]
    for group in groups:
        group.set_topology(gradwire.topology.ring(group.world_size))
    contestants = [group.neighbor_allreduce for group in groups] + [with_gloo]
    results = {}
    for name, entries, calls in (("4 KB", 1024, 200), ("4 MB", 1 << 20, 10)):
        tensor, times = torch.randn(entries), [[] for _ in contestants]
        torch.testing.assert_close(contestants[0](tensor), with_gloo(tensor))
        for _ in range(7):
            for own, average in zip(times, contestants, strict=True):
                dist.barrier()
                start = time.perf_counter()
                for _ in range(calls):
                    average(tensor)
                own.append(1000 * (time.perf_counter() - start) / calls)
        results[name] = [statistics.median(own) for own in times]
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
