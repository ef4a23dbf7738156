"""Publishing a model as numbered versions."""

import torch

from gradwire import _native
from gradwire._arguments import instance
from gradwire._call_lock import CallLock
from gradwire._elements import dtype_of, type_number
from gradwire._state_tensors import FLOATS, Model, buffer_names, state_names, state_tensors
from gradwire.errors import ArgumentError
from gradwire.group import Group


class Publisher:
    """Publishes a module's parameters and buffers, or a dict of tensors, for followers to pull.

    Each tensor travels in its own type. With `dtype`, floating-point parameters are rounded to it,
    and later publishers that give none round alike. Each published model of a job needs its own
    `name`. With `replace`, the weights need not go on from those that the job has published.
    """

    def __init__(
        self,
        group: Group,
        model: Model,
        dtype: torch.dtype | None = None,
        *,
        name: str = "model",
        replace: bool = False,
    ) -> None:
        if dtype is not None and dtype not in FLOATS:
            raise ArgumentError(f"dtype must be one of {FLOATS} or None, not {dtype!r}")
        self._group = instance("group", group, Group)
        self._model = model
        self._publishing = CallLock()
        tensors = state_tensors(model)
        buffers, names = buffer_names(tensors, model), state_names(model)
        described = []
        for key, tensor in tensors.items():
            keeps_type = dtype is None or tensor.dtype not in FLOATS or key in buffers
            like = tensor if keeps_type else torch.empty(0, dtype=dtype, device="cpu")
            own_names = names.get(id(tensor), [])
            # An export would take a module that is really called so for DDP's.
            if own_names == [key] and not key.startswith("module."):
                own_names = []
            described.append((key, tensor.shape, type_number(key, like), keeps_type, own_names))
        self._native = _native.Publisher(
            group._native,
            described,
            instance("name", name, str),
            torch.get_num_threads(),
            bool(replace),
        )
        # What each tensor is rounded to, if it is.
        self._dtypes = {
            key: None if number is None else dtype_of(number)
            for key, number in zip(tensors, self._native.roundings(), strict=True)
        }

    def publish(self) -> int:
        """Sends what has changed, and returns the version's number once the server has stored it.

        Numbers count from 1, and go on from the server's newest after a restart. It refuses
        weights that would take the followers back to the start, or to a second learner's model.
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


def _on_host(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg()
    # The extension rounds host tensors as it reads them, which saves a copy of the model.
    rounded_later = plain.is_cpu and (plain.dtype, dtype) == (torch.float32, torch.bfloat16)
    if plain.dtype in FLOATS and dtype in FLOATS and not rounded_later:
        plain = plain.to(dtype)
    return plain.cpu().contiguous()
