"""Teaches distilgpt2 by GRPO to answer with numbers, with one learner and any number of actors.

    pip install transformers
    export GRADWIRE_SERVER=127.0.0.1:7070 GRADWIRE_WORLD_SIZE=3
    GRADWIRE_RANK=0 python examples/grpo.py &  # Rank 0 learns, and the others act.
    GRADWIRE_RANK=1 python examples/grpo.py &
    GRADWIRE_RANK=2 python examples/grpo.py

Each prints lines of JSON, and may be killed and started again. The learner keeps a checkpoint in
the folder --output, and saves the trained model there. A new run needs a new --job.
"""

import argparse
import contextlib
import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import gradwire

MODEL = "distilbert/distilgpt2"
SUBJECTS = ["The price", "The score", "Her age", "The distance", "The total", "His guess"]
VERBS = ["was", "is about", "rose to", "fell to", "came to", "is now"]
ANSWERS, ANSWER_TOKENS = 8, 8
GROUPS_A_STEP = 4
MOST_STALENESS = 3
CLIP = 0.2
PATIENCE_SECONDS = 600


def reward_of(words: list[str]) -> float:
    """The share of the answer's tokens that are numbers, each different from those before."""
    return len({word.strip() for word in words if word.strip().isdigit()}) / len(words)


def answer_log_probs(model: Any, sequences: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = model(
        sequences, attention_mask=mask, position_ids=positions, logits_to_keep=ANSWER_TOKENS + 1
    )
    log_probs: torch.Tensor = output.logits[:, :-1].log_softmax(-1)
    return log_probs.gather(2, sequences[:, -ANSWER_TOKENS:, None]).squeeze(2)


def resume(model: Any, optimizer: torch.optim.Optimizer, job: str, checkpoint: Path) -> int:
    """Loads the latest weights that there are, and returns the job's newest version, or 0."""
    version = 0
    follower = gradwire.Follower(model, job=job, source="publisher")
    with follower, contextlib.suppress(gradwire.Timeout):
        version = follower.pull(timeout=0)
        print(f"going on from version {version} of job {job}", file=sys.stderr)
    # Only a checkpoint has the optimizer's moments, and the weights before they were rounded.
    if checkpoint.exists() and (saved := torch.load(checkpoint))["version"] >= version:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        print(f"loaded {checkpoint}", file=sys.stderr)
    return version


def learn(
    model: Any, group: gradwire.Group, rollouts: gradwire.ReplayBuffer, flags: argparse.Namespace
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), flags.lr, fused=True)
    output = flags.output or Path(flags.job)
    output.mkdir(parents=True, exist_ok=True)
    checkpoint = output / "checkpoint.pt"
    version = resume(model, optimizer, flags.job, checkpoint)
    # A step changes few weights once they are rounded, so this takes far fewer bytes.
    publisher = gradwire.Publisher(group, model, dtype=torch.bfloat16)

    def save_and_publish() -> int:
        """In this order, the checkpoint is never behind the actors."""
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"version": version + 1}, checkpoint.with_suffix(".new"))
        checkpoint.with_suffix(".new").replace(checkpoint)
        return publisher.publish()

    if version <= flags.steps:
        version = save_and_publish()
    while version <= flags.steps:
        batch = rollouts.take(groups=GROUPS_A_STEP, min_version=version - MOST_STALENESS)
        rewards = batch["info"]["reward"]
        advantages = gradwire.group_advantages(rewards, batch["info"]["group_index"])[:, None]
        log_probs = answer_log_probs(model, batch["sequences"], batch["attention_mask"])
        ratios = (log_probs - batch["action_log_probs"]).exp()
        gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        optimizer.zero_grad()
        torch.autograd.backward(-gains.mean())
        optimizer.step()
        version = save_and_publish()
        group.report(reward=rewards.mean())
        print(json.dumps({"version": version, "reward": rewards.mean().item()}), flush=True)
    rollouts.clear()  # Lets the actors that wait for room go on, and see the last version.
    model.save_pretrained(output)
    print(json.dumps(traffic(model, group.stats(), "up", version) | rollouts.stats()))


@torch.no_grad()
def act(model: Any, rollouts: gradwire.ReplayBuffer, flags: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with gradwire.Follower(model, job=flags.job, background=True) as follower:
        versions = set()
        while (version := follower.pull(1, timeout=PATIENCE_SECONDS)) <= flags.steps:
            versions.add(version)
            prompt = f"{random.choice(SUBJECTS)} {random.choice(VERBS)}"
            sequences = model.generate(
                **tokenizer([prompt] * ANSWERS, return_tensors="pt"),
                do_sample=True,
                top_k=0,
                min_new_tokens=ANSWER_TOKENS,
                max_new_tokens=ANSWER_TOKENS,
                pad_token_id=tokenizer.eos_token_id,
            )
            mask = torch.ones_like(sequences)
            answers = sequences[:, -ANSWER_TOKENS:].tolist()
            rewards = [reward_of([tokenizer.decode([t]) for t in answer]) for answer in answers]
            batch = {
                "sequences": sequences,
                "attention_mask": mask,
                "action_log_probs": answer_log_probs(model, sequences, mask),
                "info": {"reward": torch.tensor(rewards)},
            }
            group_id = random.getrandbits(63)  # Other answers to this prompt are another group.
            # The table stays full once the learner has finished, so look for its last version.
            with contextlib.suppress(gradwire.Timeout):
                rollouts.append(batch, groups=[group_id] * ANSWERS, version=version, timeout=60)
            print(
                json.dumps({"version": version, "text": tokenizer.decode(sequences[0])}), flush=True
            )
        print(json.dumps(traffic(model, follower.stats(), "down", len(versions) + 1)))


def traffic(model: Any, stats: dict[str, float], way: str, versions: int) -> dict[str, float]:
    """The bytes of weights that went one way, against sending each version whole as bfloat16."""
    whole = 2 * sum(parameter.numel() for parameter in model.parameters())
    return {
        "versions": versions,
        "snapshot_bytes": stats[f"snapshot_bits_{way}"] // 8,
        "change_bytes": stats[f"round_bits_{way}"] // 8,
        "whole_bytes": versions * whole,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--job", default="grpo")
    parser.add_argument("--output", type=Path, help="a folder; by default, the job's name")
    flags = parser.parse_args()

    # Without dropout, so that the learner and the actors compute the same probabilities.
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    with gradwire.connect(job=flags.job, timeout=PATIENCE_SECONDS) as group:
        # Room for a step's groups, and for two from each actor.
        limit = ANSWERS * max(GROUPS_A_STEP, 2 * group.world_size)
        rollouts = gradwire.ReplayBuffer(group, "rollouts", limit=limit, when_full="wait")
        if group.rank == 0:
            learn(model, group, rollouts, flags)
        else:
            act(model, rollouts, flags)


if __name__ == "__main__":
    main()
