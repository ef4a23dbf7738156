"""Values that the methods' original PyTorch implementations gave."""

import json
from pathlib import Path

import torch


def reference(name):
    return json.loads((Path(__file__).parents[1] / "data" / f"{name}.json").read_text())


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)
