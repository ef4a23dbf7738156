"""Fine-tunes distilgpt2 with AdamW on several workers, and prints held-out loss and bytes as JSON.

    pip install transformers
    GRADWIRE_SERVER=127.0.0.1:7070 torchrun --nproc-per-node 2 examples/finetune.py --method auto

The default text is the Python language reference that ships with Python (PSF licence).
"""

import argparse
import json
import resource
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import gradwire

MODEL = "distilbert/distilgpt2"
TOKENS = 64
HELD_OUT = 24
TWO_BIT = gradwire.DGC(0.12, value_bits=2, warmup_rounds=0)
METHODS: dict[str, dict[str, Any]] = {
    "auto": {"recipe": gradwire.Auto(ratio=1000)},
    "dense": {"compressor": gradwire.Dense()},
    "stc": {"compressor": gradwire.STC(0.01)},
    "local": {"compressor": TWO_BIT, "downlink": TWO_BIT, "local_steps": 8},
}


def read_sequences(text_file: Path | None) -> torch.Tensor:
    """Rows of TOKENS tokens, in the same random order on every worker."""
    text = text_file.read_text(encoding="utf-8-sig") if text_file else "\n".join(topics.values())
    # Repeated paragraphs would leak into the held-out rows.
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer("\n".join(paragraphs), verbose=False)["input_ids"]
    if len(tokens) < 2 * HELD_OUT * TOKENS:
        raise SystemExit(f"the text has {len(tokens)} tokens and needs {2 * HELD_OUT * TOKENS}")
    rows = torch.tensor(tokens[: len(tokens) // TOKENS * TOKENS]).view(-1, TOKENS)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


@torch.no_grad()
def mean_loss(model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return torch.stack([model(row, labels=row).loss for row in rows[:, None]]).mean()


def peak_memory_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--method", choices=[*METHODS, "alone"], default="auto")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--seed", type=int, default=0, help="of the order of the training text")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--job", help="a job of the same name is continued")
    flags = parser.parse_args()

    rows = read_sequences(flags.text)
    # Without dropout, so that the methods differ in nothing else.
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    with gradwire.connect(job=flags.job or f"finetune-{flags.method}", timeout=600) as group:
        if group.world_size > HELD_OUT:
            parser.error(f"this example has held-out text for up to {HELD_OUT} workers")
        held_out = rows[:HELD_OUT].tensor_split(group.world_size)[group.rank]
        generator = torch.Generator().manual_seed(flags.seed)
        order = HELD_OUT + torch.randperm(len(rows) - HELD_OUT, generator=generator)
        own = rows[order[group.rank :: group.world_size]]
        loss_before = group.all_reduce(mean_loss(model, held_out)).item()

        optimizer: torch.optim.Optimizer = torch.optim.AdamW(
            model.parameters(), flags.lr, fused=True
        )
        if flags.method != "alone":
            optimizer = gradwire.DistributedOptimizer(
                optimizer, model, group, **METHODS[flags.method]
            )
        for step in range(flags.steps):
            batch = own[(torch.arange(flags.batch_size) + step * flags.batch_size) % len(own)]
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
        if isinstance(optimizer, gradwire.DistributedOptimizer):
            optimizer.finish()

        stats = group.stats()
        report = {
            "loss_before": loss_before,
            "loss_after": group.all_reduce(mean_loss(model, held_out)).item(),
            "bytes_up": stats["round_bits_up"] // 8,
            "bytes_down": stats["round_bits_down"] // 8,
            "model_bytes": sum(parameter.nbytes for parameter in model.parameters()),
            "peak_memory_bytes": peak_memory_bytes(),
        }
        if group.rank == 0:
            print(json.dumps(report))


if __name__ == "__main__":
    main()
