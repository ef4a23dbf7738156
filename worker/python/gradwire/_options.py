"""The settings of an exchange, as the extension takes them."""

from gradwire import _native
from gradwire._arguments import choice, instance, real, whole
from gradwire.compressors import Compressor, native
from gradwire.recipes import Auto


def training_options(
    compressor: Compressor,
    downlink: Compressor | None,
    aggregation: str | None,
    name: str,
    *,
    local_steps: int = 1,
    outer_rate: float = 1.0,
    outer_momentum: float = 0.0,
    overlap: bool = False,
    fused: bool = False,
    recipe: Auto | None = None,
    guard: float | None = None,
    coding: str | None = None,
) -> _native.TrainingOptions:
    return _native.TrainingOptions(
        compressor=native("compressor", compressor),
        downlink=None if downlink is None else native("downlink", downlink),
        aggregation=None
        if aggregation is None
        else choice("aggregation", aggregation, _native.Aggregation),
        local_steps=whole("local_steps", local_steps),
        outer_rate=real("outer_rate", outer_rate),
        outer_momentum=real("outer_momentum", outer_momentum),
        name=instance("name", name, str),
        overlap=bool(overlap),
        fused=bool(fused),
        recipe=None if recipe is None else instance("recipe", recipe, Auto)._native(),
        guard=0 if guard is None else real("guard", guard),
        coding=None if coding is None else choice("coding", coding, _native.Coding),
    )
