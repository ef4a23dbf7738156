"""Sinkhorn-balanced expert routing, in one process or with the tokens spread over a group.

Logits have the shape (..., tokens, experts), and -inf masks a pair. A token is padding if all its
pairs are masked, or if `mask`, of the shape (..., tokens), is false for it. With a group, all ranks
must make the same calls in the same order, backward passes included.
"""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from gradwire import _native, _tensors
from gradwire._arguments import instance, real, whole
from gradwire.errors import ArgumentError, ConvergenceWarning
from gradwire.group import Group


@dataclass
class SinkhornState:
    """Gets the outcome of each call that it is given to, and starts the next from its scalings.

    `route` never starts from them, so that the same logits always get the same experts.
    `error` and `sweeps` are the highest of the problems in the batch. `load_imbalance` is the
    heaviest expert's load against the mean, after `route`.
    """

    scalings: list[float] | None = None
    error: float = 0.0
    sweeps: int = 0
    converged: bool = True
    load_imbalance: float = 0.0


def _mask_tokens(logits: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if not instance("logits", logits, torch.Tensor).is_floating_point():
        raise ArgumentError(f"logits must hold floating-point numbers, not {logits.dtype}")
    tokens, given = logits.shape[:-1], instance("mask", mask, torch.Tensor).shape
    pairs = zip(reversed(given), reversed(tokens), strict=False)
    if len(given) > len(tokens) or any(own not in (1, wanted) for own, wanted in pairs):
        raise ArgumentError(f"mask has the shape {[*given]}, but the tokens have {[*tokens]}")
    padding = mask == 0
    # An additive mask has zeros for the real tokens, and would be read the wrong way round.
    if mask.dtype != torch.bool and not (padding | (mask == 1)).all():
        raise ArgumentError("mask must hold 1 for each real token, and 0 for padding")
    return logits.masked_fill(padding.to(logits.device).unsqueeze(-1), -torch.inf)


class _Call:
    """The checked arguments of one call, and then its outcome."""

    balanced: _native.Balanced

    def __init__(
        self,
        logits: torch.Tensor,
        tol: float,
        group: Group | None,
        max_sweeps: int,
        state: SinkhornState | None,
        mask: torch.Tensor | None,
    ) -> None:
        self.group = None if group is None else instance("group", group, Group)
        with self.checking():
            self.state = state if state is None else instance("state", state, SinkhornState)
            self.masked = logits if mask is None else _mask_tokens(logits, mask)
            self.host = _tensors.floats_on_host("logits", self.masked)
            self.logits = _native.Logits(_tensors.view(self.host), self.host.shape)
            start = [real("scalings", x) for x in (state and state.scalings) or []]
            self.tol = real("tol", tol)
            self.options = _native.BalanceOptions(self.tol, whole("max_sweeps", max_sweeps), start)

    @contextlib.contextmanager
    def ranks(self) -> Iterator[_native.Group | None]:
        if self.group is None:
            yield None
        else:
            with self.group._holding(self.group._routing):
                yield self.group._native

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """The other ranks are waiting, so they too get the error of a bad argument."""
        try:
            yield
        except ArgumentError as error:
            with self.ranks() as ranks:
                _native.refuse_routing(ranks, str(error))

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape or self.host.shape, dtype=dtype or self.host.dtype, device="cpu")

    def balance(self, plan: torch.Tensor | None) -> None:
        view = None if plan is None else _tensors.view(plan)
        with self.ranks() as ranks:
            self.balanced = _native.balance(self.logits, self.options, ranks, view)

    def report(self) -> None:
        problems = self.balanced.problems
        outcome = SinkhornState(
            self.balanced.scalings,
            max((problem.error for problem in problems), default=0.0),
            max((problem.sweeps for problem in problems), default=0),
            all(problem.converged for problem in problems),
            self.balanced.load_imbalance,
        )
        if self.state is not None:
            vars(self.state).update(vars(outcome))
        if not outcome.converged:
            warnings.warn(
                f"Sinkhorn did not converge: it stopped at its cap of {outcome.sweeps} sweeps with "
                f"an error of {outcome.error:.3g}, and tol is {self.tol:g}",
                ConvergenceWarning,
                stacklevel=3,
            )


class _LogPlan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: torch.Tensor, call: _Call) -> torch.Tensor:
        plan = call.empty()
        call.balance(plan)
        context.save_for_backward(logits)
        context.call = call
        return plan.to(logits.device)

    @staticmethod
    @once_differentiable
    def backward(context: Any, incoming: torch.Tensor) -> tuple[torch.Tensor, None]:
        (logits,), call = context.saved_tensors, context.call
        host, out = _tensors.on_host("gradient", incoming), call.empty()
        with call.ranks() as ranks:
            _native.log_plan_backward(
                call.logits, call.balanced, _tensors.view(host), ranks, _tensors.view(out)
            )
        return out.to(logits.device), None


class _BalanceLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: torch.Tensor, call: _Call) -> torch.Tensor:
        # Half-precision gradients are held wider until the loss scale has been applied.
        gradient = call.empty(dtype=torch.promote_types(logits.dtype, torch.float32))
        losses = _native.balance_loss(call.logits, call.balanced, _tensors.view(gradient))
        context.save_for_backward(gradient.to(logits.device))
        return logits.new_tensor(losses).view(logits.shape[:-2])

    @staticmethod
    @once_differentiable
    def backward(context: Any, incoming: torch.Tensor) -> tuple[torch.Tensor, None]:
        (gradient,) = context.saved_tensors
        return (incoming[..., None, None] * gradient).to(incoming.dtype), None


class _Gates(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, logits: torch.Tensor, experts: torch.Tensor, call: _Call
    ) -> torch.Tensor:
        gates = call.empty(*experts.shape)
        _native.gates(call.logits, _tensors.view(experts), experts.size(-1), _tensors.view(gates))
        context.save_for_backward(logits, experts)
        context.call = call
        return gates.to(logits.device)

    @staticmethod
    @once_differentiable
    def backward(context: Any, incoming: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (logits, experts), call = context.saved_tensors, context.call
        host, out = _tensors.on_host("gradient", incoming), call.empty()
        _native.gates_backward(
            call.logits,
            _tensors.view(experts),
            experts.size(-1),
            _tensors.view(host),
            _tensors.view(out),
        )
        return out.to(logits.device), None, None


def _apply(function: Any, *arguments: object) -> torch.Tensor:
    return instance("result", function.apply(*arguments), torch.Tensor)


def log_sinkhorn(
    logits: torch.Tensor,
    tol: float = 1e-4,
    group: Group | None = None,
    *,
    max_sweeps: int = 10_000,
    state: SinkhornState | None = None,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """This rank's rows of the log plan, whose rows sum to 1/tokens and columns to 1/experts.

    Over a group, the gradient is that of the sum of all ranks' losses. Stopping at `max_sweeps`
    gives a ConvergenceWarning.
    """
    call = _Call(logits, tol, group, max_sweeps, state, mask)
    plan = _apply(_LogPlan, call.masked, call)
    call.report()
    return plan


def sinkhorn_balance_loss(
    logits: torch.Tensor,
    tol: float = 1e-4,
    group: Group | None = None,
    *,
    max_sweeps: int = 10_000,
    state: SinkhornState | None = None,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each problem, the mean over this rank's tokens of KL(balanced plan || softmax).

    The plan is held constant. The group's loss is the mean of the ranks', weighted by their tokens.
    """
    call = _Call(logits, tol, group, max_sweeps, state, mask)
    call.balance(None)
    call.report()
    return _apply(_BalanceLoss, call.masked, call)


def route(
    logits: torch.Tensor,
    k: int = 1,
    capacity_factor: float = 1.0,
    group: Group | None = None,
    *,
    tol: float = 1e-4,
    max_sweeps: int = 10_000,
    state: SinkhornState | None = None,
    mask: torch.Tensor | None = None,
    inference: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's k experts, best first, and their gates. A dropped slot is -1 with gate 0.

    Over all ranks, no expert gets more than ceil(capacity_factor * k * tokens / experts). Gates are
    the sigmoid of the raw logits for k = 1 and otherwise their softmax, and carry gradient. With
    `inference`, each token gets its k highest logits, without balancing, capacity or other ranks.

    So it does where the tokens of all ranks are too few to balance: fewer than the experts, or
    under `torch.inference_mode` fewer than eight for each.
    """
    call = _Call(logits, tol, None if inference else group, max_sweeps, state, mask)
    with call.checking():
        k, capacity_factor = whole("k", k), real("capacity_factor", capacity_factor)
        _native.check_route(k, capacity_factor, logits.size(-1))
    experts = call.empty(*logits.shape[:-1], k, dtype=torch.int64)
    with call.ranks() as ranks:
        call.balanced = _native.route(
            call.logits,
            k,
            capacity_factor,
            bool(inference),
            torch.is_inference_mode_enabled(),
            call.options,
            ranks,
            _tensors.view(experts),
        )
    if not inference:
        call.report()
    return experts.to(logits.device), _apply(_Gates, call.masked, experts, call)
