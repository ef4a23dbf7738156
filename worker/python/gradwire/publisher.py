"""Publishing a model as numbered versions."""

import torch

from gradwire import _native
from gradwire._arguments import instance
from gradwire._call_lock import CallLock
from gradwire._elements import type_number
from gradwire._state_tensors import FLOATS, Model, describe, state_tensors
from gradwire.errors import ArgumentError
from gradwire.group import Group


class Publisher:
    """Publishes a module's parameters and buffers, or a dict of tensors, for followers to pull.

    Floating-point tensors are rounded to `dtype`, or keep their own type if it is None. Each
    published model of a job needs its own `name`.
    """

    def __init__(
        self,
        group: Group,
        model: Model,
        dtype: torch.dtype | None = torch.bfloat16,
        *,
        name: str = "model",
    ) -> None:
        if dtype is not None and dtype not in FLOATS:
            raise ArgumentError(f"dtype must be one of {FLOATS} or None, not {dtype!r}")
        self._group = instance("group", group, Group)
        self._model = model
        self._publishing = CallLock()
        tensors = state_tensors(model)
        self._dtypes = {
            key: dtype if dtype is not None and tensor.dtype in FLOATS else tensor.dtype
            for key, tensor in tensors.items()
        }
        self._native = _native.Publisher(
            group._native,
            [describe(key, tensor, self._dtypes[key]) for key, tensor in tensors.items()],
            instance("name", name, str),
            torch.get_num_threads(),
        )

    def publish(self) -> int:
        """Sends what has changed, and returns the version's number once the server has stored it.

        Numbers count from 1, and go on from the server's newest after a restart.
        """
        tensors = state_tensors(self._model)
        if strangers := tensors.keys() ^ self._dtypes.keys():
            raise ArgumentError(
                f"the model has gained or lost {min(strangers)}; publish it under another name"
            )
        hosts = {key: _on_host(tensors[key], dtype) for key, dtype in self._dtypes.items()}
        arrays = [(type_number(key, t), t.shape, t.data_ptr()) for key, t in hosts.items()]
        with self._group._holding(self._publishing):
            return self._native.publish(arrays)


def _on_host(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg()
    # The extension rounds host tensors as it reads them, which saves a copy of the model.
    rounded_later = plain.is_cpu and (plain.dtype, dtype) == (torch.float32, torch.bfloat16)
    if plain.dtype in FLOATS and dtype in FLOATS and not rounded_later:
        plain = plain.to(dtype)
    return plain.cpu().contiguous()
