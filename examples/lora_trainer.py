"""Trains a LoRA adapter for distilgpt2 with Hugging Face's Trainer. Run it once at each site:

    pip install transformers accelerate peft
    export GRADWIRE_SERVER=127.0.0.1:7070 GRADWIRE_WORLD_SIZE=2
    GRADWIRE_RANK=0 python -m examples.lora_trainer out-0

Started again with the same folder, it goes on from Trainer's last checkpoint there.
"""

import argparse
import json
from pathlib import Path

import peft
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import gradwire
from examples.finetune import HELD_OUT, MODEL, mean_loss, peak_memory_bytes, read_sequences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--save-steps", type=int, default=25)
    parser.add_argument("--ratio", type=float, help="fixes the bytes, which else follow the link")
    parser.add_argument("--dense", action="store_true", help="shares every step without loss")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--job", default="lora")
    flags = parser.parse_args()

    rows = read_sequences(flags.text)
    transformers.set_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
    adamw = torch.optim.AdamW(adapter, 0.003)
    report = {"loss_before": mean_loss(model.eval(), rows[:HELD_OUT]).item()}
    report["peak_bytes_before_wrapping"] = peak_memory_bytes()

    group = gradwire.connect(job=flags.job, timeout=600)
    if flags.dense:
        optimizer = gradwire.DistributedOptimizer(
            adamw, model, group, gradwire.Dense(), frozen="local"
        )
    else:
        optimizer = gradwire.DistributedOptimizer(
            adamw, model, group, recipe=gradwire.Auto(flags.ratio), frozen="local"
        )
    report["peak_bytes_after_wrapping"] = peak_memory_bytes()

    arguments = transformers.TrainingArguments(
        str(flags.folder),
        max_steps=flags.steps,
        save_steps=flags.save_steps,
        per_device_train_batch_size=2,
        report_to=[],
    )
    own = [{"input_ids": r, "labels": r} for r in rows[HELD_OUT + group.rank :: group.world_size]]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=own, optimizers=(optimizer, None)
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(flags.folder))
    optimizer.finish()
    model.save_pretrained(flags.folder / "adapter")

    stats = group.stats()
    report |= {
        "loss_after": mean_loss(model.eval(), rows[:HELD_OUT]).item(),
        "adapter_bytes": sum(parameter.nbytes for parameter in adapter),
        "first_bytes_up": (stats["snapshot_bits_up"] + stats["control_bits_up"]) // 8,
        "round_bytes_up": stats["round_bits_up"] // 8,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
