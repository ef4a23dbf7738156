"""Sharing the steps of any torch.optim optimizer."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradwire import _native, _sgd, _tensors
from gradwire._arguments import instance, whole
from gradwire.compressors import STC, Compressor, training_options
from gradwire.errors import ArgumentError, Error
from gradwire.group import Group
from gradwire.recipes import Auto, RoundPlan

_USUAL_COMPRESSOR = STC(0.0025)
_OWN_KEYS = ("gradwire", "gradwire_model")

Places = dict[str, tuple[torch.nn.Module, str]]


def _shared_tensors(model: torch.nn.Module) -> tuple[Places, list[_native.TensorSpec]]:
    """Where each is found, and the layout. A module may replace its tensors, so none is kept."""
    names = [name for name, _ in model.named_parameters()]
    places, layout = {}, []
    for name in names + [name for name, _ in model.named_buffers()]:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        buffer = attribute in module._buffers
        persistent = attribute not in module._non_persistent_buffers_set
        if spec := _tensors.spec(name, getattr(module, attribute), buffer, persistent):
            places[name] = module, attribute
            layout.append(spec)
    return places, layout


class DistributedOptimizer(torch.optim.Optimizer):
    """Steps `inner`, then exchanges the change that it made with the job's other workers.

    Creating it overwrites the model with the job's weights, which a new job takes from rank 0. It
    shares `param_groups` and `state` with `inner`. Call `finish` after the last step.

    With `recipe=Auto()`, rounds run behind training and gradwire chooses their settings. Otherwise
    the arguments set them, and all workers hold the same weights after every round.

    Buffers are averaged without loss, integer ones rounded. A buffer stays local if it is not
    persistent, or if it holds a non-finite value at the start, as some masks do.

    With `overlap`, each round runs while the next steps are computed, from weights that are then
    one round old.

    With `fused`, gradwire takes the steps of plain SGD itself, which is faster. Neither
    `inner.step` nor its hooks then run. It is for models that only the optimizer changes.
    """

    # GradScaler then calls step even after an overflow, so that no rank is left waiting.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        model: torch.nn.Module,
        group: Group,
        compressor: Compressor = _USUAL_COMPRESSOR,
        local_steps: int = 1,
        *,
        downlink: Compressor | None = None,
        aggregation: str | None = None,
        outer_rate: float = 1.0,
        outer_momentum: float = 0.0,
        name: str = "model",
        overlap: bool = False,
        fused: bool = False,
        recipe: Auto | None = None,
    ) -> None:
        self.inner = instance("inner", inner, torch.optim.Optimizer)
        self._group = instance("group", group, Group)
        self._places, layout = _shared_tensors(instance("model", model, torch.nn.Module))
        if recipe is not None and compressor is not _USUAL_COMPRESSOR:
            raise ArgumentError(
                "compressor cannot be set together with Auto, which chooses for itself"
            )
        self._automatic = recipe is not None
        self._in_lockstep = local_steps == 1 and not self._automatic
        self._lock = threading.Lock()
        options = training_options(
            compressor,
            downlink,
            aggregation,
            name,
            local_steps=local_steps,
            outer_rate=outer_rate,
            outer_momentum=outer_momentum,
            overlap=overlap,
            fused=fused,
            recipe=recipe,
        )
        self._rates(self._tensors())
        self._replica = _native.Replica(group._native, layout, options, _sgd.facts(inner))
        # Sets up the base class's hooks; its __init__ would replace the shared groups and state.
        super().__setstate__({})
        self.sync()

    def __getattr__(self, name: str) -> Any:
        # Looked up each time, because loading a state_dict replaces them.
        if name in ("param_groups", "state", "defaults"):
            return getattr(self.inner, name)
        raise AttributeError(name)

    def __getstate__(self) -> dict[str, Any]:
        raise Error("a DistributedOptimizer cannot be copied or pickled; save its state_dict()")

    @property
    def round(self) -> int:
        """The number of finished rounds that this worker knows of."""
        return self._replica.exchange.round

    @property
    def plan(self) -> RoundPlan | None:
        """The latest choice of Auto, if it has made one."""
        plan = self._replica.plan()
        return None if plan is None else RoundPlan(*plan)

    def step(self, closure: Callable[[], Any] | None = None, *, examples: int = 1) -> Any:
        """Steps `inner`, and runs a round if one is due. Returns the closure's loss.

        `examples` is this step's share of the worker's weight in a weighted mean.
        """
        examples = whole("examples", examples, 0, 2**48)
        self._group._native.check()
        overflowed = self._unscale()
        if overflowed and self._in_lockstep and not self._replica.exchange.unfinished:
            with self._slots() as slots:
                self._replica.exchange.skip(slots, "a gradient overflowed")
            return None
        if closure is None and not overflowed and self._step_fused(examples):
            return None
        loss = None
        if not overflowed:
            with contextlib.ExitStack() as stack:
                if self._replica.replaces_momentum:
                    stack.enter_context(_sgd.without_momentum(self.inner))
                loss = self.inner.step() if closure is None else self.inner.step(closure)
        with self._group._holding(self._lock):
            if not self._replica.needs_model:
                self._replica.after_local_step(
                    self._rates(self._tensors(), not overflowed), examples
                )
                return loss
        with self._slots(stepped=not overflowed) as slots:
            self._replica.after_step(slots, examples, torch.get_num_threads())
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The parameters must have been in the model from the start; they may have been frozen."""
        self.inner.add_param_group(param_group)
        try:
            self._rates(self._tensors())
        except ArgumentError:
            self.inner.param_groups.pop()
            raise

    def finish(self) -> None:
        """Shares the last steps, waits, and leaves the published weights in the model.

        Every rank calls it, whatever its number of steps. Training may go on afterwards.
        """
        with self._slots() as slots:
            self._replica.finish(slots, torch.get_num_threads())

    def sync(self) -> None:
        """Finishes a round that is still open, as after a timeout or Ctrl-C, and catches up.

        Local steps since the last round go with the next round.
        """
        with self._slots() as slots:
            self._replica.sync(slots)

    def await_turn(self, until_round: int) -> None:
        """With partial participation, waits for this worker's turn or for that round."""
        with self._slots() as slots:
            self._replica.exchange.await_turn(slots, whole("until_round", until_round, 0, 2**63))

    def residuals(self) -> dict[str, torch.Tensor]:
        """A float32 copy of each tensor's change that has not been sent yet."""
        with self._group._holding(self._lock):
            return {
                name: _tensors.residual(self._replica.exchange.residual(place), tensor.shape)
                for place, (name, tensor) in enumerate(self._tensors().items())
            }

    def state_dict(self) -> dict[str, Any]:
        """That of `inner`, with this rank's round, weights, residual and momentum as "gradwire"."""
        with self._lock:
            state = {**self.inner.state_dict(), "gradwire": _tensors.saved_state(self._replica)}
            # Under Auto a rank's model is its own, and wrapping overwrites one that was loaded.
            if self._automatic:
                state["gradwire_model"] = {
                    name: tensor.detach().to("cpu", copy=True)
                    for name, tensor in self._tensors().items()
                    if tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter)
                }
            return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Goes on from the saved state, or from the job's weights if the job is further on."""
        inner_state = {key: value for key, value in state_dict.items() if key not in _OWN_KEYS}
        if "gradwire" in state_dict:
            with self._group._holding(self._lock):
                _tensors.load_state(self._replica, state_dict["gradwire"])
                tensors = self._tensors()
                for name, saved in state_dict.get("gradwire_model", {}).items():
                    tensors[name].detach().copy_(saved)
            self.sync()
        self.inner.load_state_dict(inner_state)

    def _step_fused(self, examples: int) -> bool:
        """Leaves the step to the extension if that can take it, and says whether it did."""
        if not (self._replica.fused and self._replica.steps_plainly(_sgd.facts(self.inner))):
            return False
        gradients = _sgd.plain_gradients(self.inner)
        if gradients is None:
            return False
        views = [gradients.get(id(tensor)) for tensor in self._tensors().values()]
        # A scheduler that was given `inner` would otherwise warn that it has never stepped.
        vars(self.inner)["_opt_called"] = True
        with self._slots(stepped=True) as slots:
            return self._replica.step_fused(slots, views, examples, torch.get_num_threads())

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: getattr(*place) for name, place in self._places.items()}

    def _rates(self, tensors: dict[str, torch.Tensor], stepped: bool = False) -> list[float | None]:
        """The learning rate of each tensor that may have changed."""
        rates = {
            id(tensor): 0.0 if attribute in module._buffers else None
            for tensor, (module, attribute) in zip(
                tensors.values(), self._places.values(), strict=True
            )
        }
        for group in self.inner.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in rates:
                    raise ArgumentError("inner has a parameter that model does not have")
                if stepped and parameter.grad is not None:
                    rates[id(parameter)] = 1.0 if group.get("lr") is None else float(group["lr"])
        return [rates[id(tensor)] for tensor in tensors.values()]

    @contextlib.contextmanager
    def _slots(self, stepped: bool = False) -> Iterator["list[_native.Slot]"]:
        with self._group._holding(self._lock):
            tensors = self._tensors()
            with _tensors.slots(tensors, self._rates(tensors, stepped)) as slots:
                yield slots

    def _unscale(self) -> bool:
        """Does GradScaler's part of a step, and says whether the step is to be left out."""
        found_inf = getattr(self, "found_inf", None)
        if found_inf is None:
            return False
        overflowed = bool(found_inf)
        # This rank must hear of another's overflow before its own optimizer has moved.
        if not overflowed and self._in_lockstep and self._group._native.awaits_all:
            with self._group._holding(self._lock):
                overflowed = self._replica.exchange.others_skip()
        scale = getattr(self, "grad_scale", None)
        if scale is not None and not overflowed:
            for group in self.inner.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.grad.detach().div_(float(scale))
        return overflowed
