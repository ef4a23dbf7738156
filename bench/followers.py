"""Versions of distilgpt2 under AdamW at 3e-6, as bfloat16; and 200 followers of a smaller model."""

import collections
import contextlib
import copy
import importlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import gradwire
from bench.peers import python_with
from bench.report import header, median_milliseconds, row
from tests.support.relay import Relay

UNMEASURED_STEPS, MEASURED_STEPS = 12, 7
OURS = "gradwire"
FOLLOWERS = 200


def words_of(tensor):
    return tensor.detach().view(-1).view(torch.int16).numpy()


class Pairs:
    """An int32 index and a value for each changed weight, as verl and TRL send."""

    def encode(self, old, new):
        indices = np.flatnonzero(old != new)
        return self.pack(indices.astype(np.int32), new[indices])

    def apply(self, parts, words):
        indices, values = self.unpack(parts)
        words[indices] = values

    def pack(self, indices, values):
        return [indices.tobytes(), values.tobytes()]

    def unpack(self, parts):
        return np.frombuffer(parts[0], np.int32), np.frombuffer(parts[1], np.int16)


class Gaps(Pairs):
    """Gaps and values, each split into planes of bytes, which zstd compresses best."""

    def __init__(self, zstd):
        self.zstd = zstd

    def pack(self, indices, values):
        arrays = np.diff(indices, prepend=np.int32(0)), values
        planes = [plane for a in arrays for plane in a.view(np.uint8).reshape(-1, a.itemsize).T]
        return [self.zstd.compress(plane.tobytes(), 1) for plane in planes]

    def unpack(self, parts):
        planes = [np.frombuffer(self.zstd.decompress(part), np.uint8) for part in parts]
        gaps, values = (
            np.stack(planes[:4], 1).view(np.int32),
            np.stack(planes[4:], 1).view(np.int16),
        )
        return gaps.cumsum(), values.ravel()


class Xor:
    def __init__(self, zstd):
        self.zstd = zstd

    def encode(self, old, new):
        return [self.zstd.compress(old ^ new, 1)]

    def apply(self, parts, words):
        words ^= np.frombuffer(self.zstd.decompress(parts[0]), np.int16)


@contextlib.contextmanager
def timed(milliseconds):
    start = time.perf_counter()
    yield
    milliseconds.append(1000 * (time.perf_counter() - start))


class Peer:
    """It rounds, encodes and applies tensor by tensor, with no server and no checksum."""

    def __init__(self, coder, model):
        self.coder, self.model = coder, model
        self.published = [words_of(p.bfloat16()) for p in model.parameters()]
        self.followed = [words.copy() for words in self.published]

    def step(self, figures):
        messages = []
        with timed(figures["publish"]):
            for place, parameter in enumerate(self.model.parameters()):
                new = words_of(parameter.bfloat16())
                messages.append(self.coder.encode(self.published[place], new))
                self.published[place] = new
        with timed(figures["apply"]):
            for parts, words in zip(messages, self.followed, strict=True):
                self.coder.apply(parts, words)
        assert all(map(np.array_equal, self.followed, self.published))
        return sum(len(part) for parts in messages for part in parts)


class Ours:
    """It goes through a server that stores versions. Its bytes are a second follower's on TCP."""

    def __init__(self, group, server, relay, model):
        self.group, self.model, self.relay = group, model, relay
        self.publisher = gradwire.Publisher(group, model, torch.bfloat16)
        self.copies = [copy.deepcopy(model).bfloat16() for _ in range(2)]
        self.followers = [
            gradwire.Follower(own, address, "bench")
            for own, address in zip(self.copies, [server.address, relay.address], strict=True)
        ]
        version = self.publisher.publish()
        for follower in self.followers:
            follower.pull(version)

    def step(self, figures):
        waited = self.group.stats()["wait_seconds"]
        with timed(figures["whole"]):
            version = self.publisher.publish()
        waited = self.group.stats()["wait_seconds"] - waited
        figures["publish"].append(figures["whole"][-1] - 1000 * waited)
        with timed(figures["apply"]):
            self.followers[0].pull(version)
        before = sum(self.relay.bytes.values())
        self.followers[1].pull(version)
        for own in self.copies:
            pairs = zip(own.parameters(), self.model.parameters(), strict=True)
            assert all(torch.equal(held, parameter.bfloat16()) for held, parameter in pairs)
        return sum(self.relay.bytes.values()) - before


def versions(cluster):
    python_with("transformers", "zstandard")
    zstd, example = map(importlib.import_module, ("zstandard", "examples.finetune"))
    rows = example.read_sequences(None)
    model = example.transformers.AutoModelForCausalLM.from_pretrained(example.MODEL).eval()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-6, fused=True)

    def train(step):
        batch = rows[4 * step : 4 * step + 4]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for step in range(UNMEASURED_STEPS):
        train(step)
    server = cluster.server(state_dir=cluster.folder / "state", lease_seconds=60)
    with gradwire.connect(server.address, "bench", 0, 1) as group, Relay(server.address) as relay:
        methods = {
            OURS: Ours(group, server, relay, model),
            "index and value": Peer(Pairs(), model),
            "gaps and values, zstd": Peer(Gaps(zstd), model),
            "XOR, zstd": Peer(Xor(zstd), model),
        }
        figures = {name: collections.defaultdict(list) for name in methods}
        adds, changes = [], []
        others = [torch.ones_like(parameter) for parameter in model.parameters()]

        @torch.no_grad()
        def add():
            for other, parameter in zip(others, model.parameters(), strict=True):
                other.add_(parameter)

        for step in range(UNMEASURED_STEPS, UNMEASURED_STEPS + MEASURED_STEPS):
            train(step)
            adds += median_milliseconds([add], 3)
            for name, method in methods.items():
                time.sleep(0.3)  # OpenMP's idle threads spin for 0.2 s.
                figures[name]["bytes"].append(method.step(figures[name]))
            changes.append(figures["index and value"]["bytes"][-1] / 6)
    one_add, share = statistics.median(adds), statistics.mean(changes) / model.num_parameters()
    print(f"A step changes {share:.2%} of the weights. An in-place add takes {one_add:.1f} ms.\n")
    header("Method", "Bits a changed weight", "MB a version", "Publishing, adds", "Applying, adds")
    for name, own in figures.items():
        bits = 8 * sum(own["bytes"]) / sum(changes)
        costs = [statistics.median(own[stage]) / one_add for stage in ("publish", "apply")]
        size = statistics.mean(own["bytes"]) / 1e6
        row(name, f"{bits:.1f}", f"{size:.2f}", *(f"{cost:.1f}" for cost in costs))
        if name == OURS:
            whole = statistics.median(own["whole"]) / one_add
            row("with the server's check and write", "", "", f"{whole:.1f}", "")
            yield "at most 7.5 bits a changed weight", bits <= 7.5
            yield "publishing within 5 adds", costs[0] <= 5
            yield "applying within 5 adds", costs[1] <= 5


def crowd(cluster):
    print()
    header("Followers", "Until all hold a version, ms", "Publishing, ms", "Server's memory, MB")
    for count in (1, FOLLOWERS):
        server = cluster.server(lease_seconds=60)
        weights = {"weight": torch.randn(2_000_000) / 10}
        copies = [{"weight": torch.zeros(2_000_000).bfloat16()} for _ in range(count)]
        with contextlib.ExitStack() as stack:
            group = stack.enter_context(gradwire.connect(server.address, "bench", 0, 1))
            threads = stack.enter_context(ThreadPoolExecutor(count))
            followers = [
                stack.enter_context(gradwire.Follower(own, server.address, "bench"))
                for own in copies
            ]
            publisher = gradwire.Publisher(group, weights, torch.bfloat16)
            reaching, publishing = [], []
            for version in range(1, 12):
                weights["weight"].add_(torch.randn(2_000_000), alpha=1e-6)
                pulls = [threads.submit(follower.pull, version) for follower in followers]
                time.sleep(0.5)
                with timed(reaching):
                    with timed(publishing):
                        publisher.publish()
                    reached = {pull.result() for pull in pulls}
                assert reached == {version}
            memory = server.metric("gradwire_memory_bytes") / 1e6
        medians = (f"{statistics.median(times[1:]):.0f}" for times in (reaching, publishing))
        row(count, *medians, f"{memory:.1f}")
        expected = weights["weight"].bfloat16()
        exact = all(torch.equal(own["weight"], expected) for own in copies)
        yield f"{count} followers hold the publisher's bits", exact


def run(cluster):
    yield from versions(cluster)
    yield from crowd(cluster)
