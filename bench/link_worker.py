"""A worker of link_site.py. It takes a run on each line of stdin, and prints what that came to."""

import contextlib
import dataclasses
import datetime
import importlib
import json
import logging
import math
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging import averagers, utils
from torch.nn.parallel import DistributedDataParallel

import gradwire
from bench.network import SERVER, WORKERS, sent_bytes
from bench.tasks import CLOTHES, SMALL, Clothes, Trainer

TASKS = {
    "transformer": dataclasses.replace(SMALL, batch=4),
    "mlp": CLOTHES,
    "wide": Clothes((1024, 1024), batch=64),
    "2M": Clothes((1088, 1088), batch=16, adamw=True),
}


class Run:
    """Each method is a context in which to train. Entering it connects, and leaving it finishes."""

    def __init__(self, trainer, rank, number, step_seconds, afterwards):
        self.trainer, self.rank, self.number = trainer, rank, number
        self.step_seconds, self.step_end = step_seconds, 0
        self.after_step = lambda: None
        self.afterwards = afterwards

    def await_accelerator(self):
        """A sleep fills the forward and backward pass up to the step's time."""
        time.sleep(max(0, self.step_end - time.perf_counter()))

    def train(self):
        for _ in range(self.trainer.task.steps):
            self.step_end = time.perf_counter() + self.step_seconds
            self.trainer.backward()
            self.await_accelerator()
            self.trainer.optimizer.step()
            self.after_step()

    def alone(self):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def gradwire(self, density=None, **options):
        trainer = self.trainer
        options |= {"compressor": gradwire.STC(density)} if density else {"recipe": gradwire.Auto()}
        group = self.afterwards.enter_context(
            gradwire.connect(f"{SERVER}:7070", f"{self.number}", self.rank, trainer.workers)
        )
        trainer.optimizer = gradwire.DistributedOptimizer(
            trainer.optimizer, trainer.model, group, **options
        )
        yield
        # `release` runs this with a release that has no finish.
        getattr(trainer.optimizer, "finish", trainer.optimizer.sync)()

    @contextlib.contextmanager
    def gloo(self):
        address = f"tcp://{WORKERS[0]}:{20000 + self.number}"
        dist.init_process_group("gloo", address, rank=self.rank, world_size=self.trainer.workers)
        self.afterwards.callback(dist.destroy_process_group)
        yield

    @contextlib.contextmanager
    def ddp(self, fp16=False, power_rank=None):
        state, hook = (
            None,
            default_hooks.fp16_compress_hook if fp16 else default_hooks.allreduce_hook,
        )
        if power_rank:
            state = powerSGD_hook.PowerSGDState(None, power_rank, start_powerSGD_iter=2)
            hook = powerSGD_hook.powerSGD_hook

        def after_backward(state, bucket):
            self.await_accelerator()
            return hook(state, bucket)

        with self.gloo():
            # One bucket, because the PowerSGD hook hangs on Gloo with several.
            self.trainer.forward = DistributedDataParallel(
                self.trainer.model, init_sync=False, bucket_cap_mb=100, gradient_as_bucket_view=True
            )
            self.trainer.forward.register_comm_hook(state, after_backward)
            yield

    @contextlib.contextmanager
    def local(self, period):
        parameters = list(self.trainer.model.parameters())
        with self.gloo():
            averager = averagers.PeriodicModelAverager(period, warmup_steps=period - 1)
            self.after_step = lambda: averager.average_parameters(parameters)
            yield
            if self.trainer.done % period:
                utils.average_parameters(iter(parameters), dist.group.WORLD)

    @contextlib.contextmanager
    def diloco(self, period, outer, delay):
        """Two fragments. A fragment's result is applied after `delay`, a share of the period."""
        from torchft import Manager, ProcessGroupGloo
        from torchft.coordination import LighthouseServer
        from torchft.local_sgd import DiLoCo

        trainer, port = self.trainer, 20000 + self.number
        parameters = list(trainer.model.parameters())
        ends = torch.tensor([parameter.numel() for parameter in parameters]).cumsum(0)
        half = int((ends - ends[-1] / 2).abs().argmin()) + 1
        fragments = [
            torch.nn.ParameterList(part) for part in (parameters[:half], parameters[half:])
        ]
        if self.rank == 0:
            lighthouse = LighthouseServer(f"0.0.0.0:{port}", trainer.workers, quorum_tick_ms=10)
            self.afterwards.callback(lighthouse.shutdown)
        self.store = dist.TCPStore(WORKERS[self.rank], 0, is_master=True, wait_for_workers=False)
        manager = Manager(
            ProcessGroupGloo(datetime.timedelta(minutes=5)),
            load_state_dict=None,
            state_dict=None,
            min_replica_size=trainer.workers,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            store_addr=WORKERS[self.rank],
            store_port=self.store.port,
            lighthouse_addr=f"http://{WORKERS[0]}:{port}",
            replica_id=f"rank{self.rank}",
            hostname=WORKERS[self.rank],
            init_sync=False,
        )
        self.afterwards.callback(manager.shutdown, wait=False)
        optimizers = [
            torch.optim.SGD(fragment.parameters(), *outer, nesterov=outer[1] > 0)
            for fragment in fragments
        ]
        with DiLoCo(
            manager,
            fragments,
            trainer.optimizer,
            optimizers,
            period,
            pin_memory=False,
            use_bucketization=True,
            fragment_sync_delay=int(delay * period),
            fragment_update_alpha=0.5 if delay else 0,
        ):
            yield


def run(rank, afterwards, number, workers, task, steps, seed, rate, step_seconds, kind, **options):
    task = dataclasses.replace(TASKS[task], steps=steps)
    training = Run(
        Trainer(task, seed, rate, range(rank, rank + 1), workers),
        rank,
        number,
        step_seconds,
        afterwards,
    )
    if kind == "diloco":
        importlib.import_module("torchft")
        logging.getLogger("torchft").setLevel(logging.ERROR)  # It warns that there is no NCCL.
    print("ready", flush=True)
    sys.stdin.readline()
    start, sent_before = time.perf_counter(), sent_bytes()
    try:
        with getattr(training, kind)(**options):
            first_step = time.perf_counter()
            training.train()
            last_step = time.perf_counter()
    except gradwire.ArgumentError:  # It diverged.
        return dict.fromkeys(("seconds", "step_seconds", "bytes", "score"), math.inf)
    return {
        "seconds": time.perf_counter() - start,
        "step_seconds": (last_step - first_step) / steps,
        "bytes": sent_bytes() - sent_before,
        "score": task.score(training.trainer.model) if rank == 0 else None,
    }


def main(rank):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for line in sys.stdin:
        # What other ranks may still need is taken down once all have ended.
        with contextlib.ExitStack() as afterwards:
            print(json.dumps(run(rank, afterwards, **json.loads(line))), flush=True)
            sys.stdin.readline()


if __name__ == "__main__":
    main(int(sys.argv[1]))
