"""Payloads of real updates against log2 C(n, k) plus their signs or values, on one thread."""

import json
import lzma
import math
import subprocess

import torch

import gradwire
from bench import updates
from bench.report import PROGRAMS, header, row
from tests.support.context_decoder import payload_of

MOST_SHARES = {
    "distilgpt2's blocks, rate 3e-6, 0.01": 0.68,
    "distilgpt2's blocks, rate 3e-6, 0.03": 0.68,
    "distilgpt2's blocks, rate 1e-4, 0.01": 0.68,
    "a wide layer's gradient, 0.01": 0.70,
    "`mlp` in training, 0.0025": 0.92,
    "Gaussian noise, 0.01": 1.01,
}


def bound_bits(tensor, value_bits):
    size, count = tensor.numel(), int(tensor.count_nonzero())
    places = math.lgamma(size + 1) - math.lgamma(count + 1) - math.lgamma(size - count + 1)
    return places / math.log(2) + count * value_bits


def as_bytes(tensor, value_bits):
    """zstd and xz do best with the gaps' low bytes, their high bytes and the codes apart."""
    flat = tensor.flatten()
    indices = flat.nonzero().flatten()
    gaps, values = indices.diff(prepend=torch.tensor([-1])) - 1, flat[indices]
    codes = (
        (values < 0) + 2 * (values.abs() > values.abs().min()) if value_bits == 2 else values < 0
    )
    planes = [gaps >> shift & 255 for shift in (0, 8, 16) if shift == 0 or gaps.max() >> shift]
    return torch.cat([*planes, codes]).to(torch.uint8).numpy().tobytes()


def general_purpose(data):
    zstd = subprocess.run(
        ["zstd", "-19", "--no-check", "-c"], input=data, capture_output=True, check=True
    )
    filters = [
        {
            "id": lzma.FILTER_LZMA2,
            "preset": 9 | lzma.PRESET_EXTREME,
            "pb": 0,
            "lc": 0,
            "dict_size": 1 << 23,
        }
    ]
    return len(zstd.stdout), len(lzma.compress(data, lzma.FORMAT_RAW, filters=filters))


def measure(cluster, rounds, compressor):
    value_bits = getattr(compressor, "value_bits", 1)
    total = dict.fromkeys(("bound", "golomb", "context", "zstd", "xz", "entries"), 0)
    with (path := cluster.folder / "tensors").open("wb") as stored:
        for tensors in rounds:
            coded = [gradwire.encode(tensor, compressor) for tensor in tensors]
            sent = [gradwire.decode(data) for data in coded]
            stored.writelines(len(data).to_bytes(4, "little") + data for data in coded)
            # A round's payload has one format byte, and then each tensor's record.
            for coding in ("golomb", "context"):
                records = (payload_of(gradwire.encode(t, compressor, coding))[1:] for t in tensors)
                total[coding] += 1 + sum(map(len, records))
            sent = [tensor for tensor in sent if tensor.any()]
            levels = 4 * value_bits * len(sent)
            sizes = general_purpose(b"".join(as_bytes(tensor, value_bits) for tensor in sent))
            for name, size in zip(("zstd", "xz"), sizes, strict=True):
                total[name] += size + levels
            total["bound"] += sum(bound_bits(tensor, value_bits) for tensor in sent) / 8
            total["entries"] += sum(int(tensor.count_nonzero()) for tensor in sent)
    return total, json.loads(cluster.spawn([PROGRAMS / "coding_bench", path]).succeeds().stdout)


def run(cluster):
    titles = "Golomb", "Context", "zstd", "xz", "Encode, ns", "Decode, ns", "Pays below, Mbit/s"
    for title, kinds in (("Tuned on", updates.TUNED), ("Held aside", updates.HELD_ASIDE)):
        header(title, *titles)
        for name, (make, compressor) in kinds.items():
            total, seconds = measure(cluster, make(), compressor)
            shares = {
                key: total[key] / total["bound"] for key in ("golomb", "context", "zstd", "xz")
            }
            times = [
                1e9 * seconds[f"context_{way}"] / total["entries"] for way in ("encode", "decode")
            ]
            extra = sum(
                seconds[f"context_{way}"] - seconds[f"golomb_{way}"] for way in ("encode", "decode")
            )
            pays = 8e-6 * (total["golomb"] - total["context"]) / extra
            row(
                name,
                *(f"{share:.1%}" for share in shares.values()),
                *map(round, times),
                f"{pays:.0f}",
            )
            if most := MOST_SHARES.get(name):
                yield f"{name}: within {most:.0%} of the bound", shares["context"] <= most
                yield f"{name}: within 100 ns an entry", max(times) <= 100
        print()
