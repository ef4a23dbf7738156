"""A worker of link.py. It takes a call on each line of stdin, and prints its result."""

import itertools
import json
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import gradwire
from bench.link_model import Trainer, load
from bench.network import SERVER, WORKERS, interface_bytes

JOB_NUMBERS = itertools.count()


class Worker:
    def __init__(self, rank):
        self.rank, (self.train, self.test) = rank, load(rank)
        self.group = None
        dist.init_process_group("gloo", f"tcp://{WORKERS[0]}:29500", rank=rank, world_size=2)

    def start(self, kind, rate, steps, momentum=0.9, period=1, rank=1, density=1, **options):
        if self.group:
            self.group.close()
        trainer = self.trainer = Trainer(self.rank, self.train, rate, momentum, steps)
        self.kind, self.period = kind, period
        if kind in ("ddp", "fp16", "powersgd"):
            # One bucket, because the PowerSGD hook hangs on Gloo with several.
            ddp = trainer.forward = DistributedDataParallel(
                trainer.model, init_sync=False, bucket_cap_mb=100, gradient_as_bucket_view=True
            )
            if kind == "fp16":
                ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
            if kind == "powersgd":
                state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
                ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        if kind == "gradwire":
            self.group = gradwire.connect(
                f"{SERVER}:7070", f"job{next(JOB_NUMBERS)}", self.rank, 2, 10
            )
            trainer.optimizer = gradwire.DistributedOptimizer(
                trainer.optimizer,
                trainer.model,
                self.group,
                gradwire.STC(density),
                period,
                **options,
            )

    @torch.no_grad()
    def average_weights(self):
        parameters = list(self.trainer.model.parameters())
        flat = torch.nn.utils.parameters_to_vector(parameters)
        dist.all_reduce(flat)
        torch.nn.utils.vector_to_parameters(flat.div_(2), parameters)

    def advance(self, steps):
        """Seconds, and bytes sent and received, for each step."""
        dist.barrier()
        start = time.perf_counter(), *interface_bytes()
        for _ in range(steps):
            self.trainer.step()
            if self.kind == "local" and self.trainer.done % self.period == 0:
                self.average_weights()
        if self.kind == "gradwire":
            self.trainer.optimizer.sync()
        end = time.perf_counter(), *interface_bytes()
        return [(after - before) / steps for before, after in zip(start, end, strict=True)]

    def finish(self, steps):
        """Trains to the end. Gives the seconds taken and this rank's part of the accuracy."""
        try:
            seconds = steps * self.advance(steps)[0]
        except gradwire.Error:  # It diverged.
            self.group.close()
            return None
        with torch.no_grad():
            right = self.trainer.model(self.test[0]).argmax(1) == self.test[1]
        return seconds, right.float().mean().item()


def main(rank):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    worker = Worker(rank)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(getattr(worker, name)(**arguments)), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
