"""Trains the small language model with Lightning, in mixed precision. Run it once at each site:

    pip install lightning safetensors
    export GRADWIRE_SERVER=127.0.0.1:7070 GRADWIRE_WORLD_SIZE=2
    GRADWIRE_RANK=0 python -m examples.lightning_module book.txt out-0

Started again with the same folder, it goes on from the checkpoint there.
"""

import argparse
from pathlib import Path

import lightning
import safetensors.torch
import torch

import gradwire
from examples.language_model import Transformer, read_text, split_passages


class LanguageModel(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, text: Path, group: gradwire.Group, recipe: gradwire.Auto) -> None:
        super().__init__()
        self.model, self.group, self.recipe = Transformer(64, 2, 48), group, recipe
        self.passages = split_passages(read_text(text), 48)[0][group.rank :: group.world_size]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        adamw = torch.optim.AdamW(self.parameters(), 0.004)
        self.shared = gradwire.DistributedOptimizer(adamw, self, self.group, recipe=self.recipe)
        return self.shared

    def training_step(self, _: object) -> torch.Tensor:
        # Lightning restores neither a loader's place nor the random state, but it does the step.
        draws = torch.Generator().manual_seed(self.global_step)
        batch = self.passages[torch.randint(len(self.passages), (16,), generator=draws)]
        loss: torch.Tensor = self.model(batch.to(self.device))
        return loss

    def on_train_end(self) -> None:
        self.shared.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-steps", type=int, default=300)
    parser.add_argument("--ratio", type=float, help="fixes the bytes, which else follow the link")
    parser.add_argument("--job", default="lightning")
    flags = parser.parse_args()

    torch.manual_seed(0)
    module = LanguageModel(flags.text, gradwire.connect(job=flags.job), gradwire.Auto(flags.ratio))
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        flags.folder,
        "checkpoint",
        every_n_train_steps=flags.save_steps,
        enable_version_counter=False,
    )
    trainer = lightning.Trainer(
        devices=1,
        max_steps=flags.steps,
        precision="bf16-mixed",
        gradient_clip_val=1,
        callbacks=[saver],
        logger=False,
    )
    checkpoint = flags.folder / "checkpoint.ckpt"
    trainer.fit(module, range(flags.steps), ckpt_path=checkpoint if checkpoint.exists() else None)
    safetensors.torch.save_file(module.state_dict(), flags.folder / "model.safetensors")


if __name__ == "__main__":
    main()
