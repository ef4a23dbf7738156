"""Batches of experience for the replay tests."""

import torch


def batch_of(numbers, tokens=6, actions=3, **fields):
    """Unpadded items whose tokens all equal their number."""
    numbers = torch.as_tensor(list(numbers))
    count = len(numbers)
    return {
        "sequences": numbers[:, None].repeat(1, tokens),
        "attention_mask": torch.ones(count, tokens, dtype=torch.long),
        "action_mask": torch.ones(count, actions, dtype=torch.bool),
        "action_log_probs": torch.zeros(count, actions),
        "returns": torch.zeros(count, actions),
        "advantages": numbers[:, None].repeat(1, actions).float(),
    } | fields


def numbers_in(batch):
    return batch["sequences"][:, -1].tolist()


def contents(buffer):
    return [item["sequences"][-1].item() for item in buffer]
