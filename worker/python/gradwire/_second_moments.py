"""Averaging the second moments of optimizers like Adam, between sites whose data differ.

They travel as the factors that MomentNews describes in include/gradwire/training.h.
"""

from typing import NamedTuple

import torch

from gradwire import _native, _sharding


class _Moment(NamedTuple):
    parameter: torch.Tensor
    values: torch.Tensor | None  # There are none before the parameter's first gradient.
    bias: float  # What the optimizer divides them by.

    @property
    def rows(self) -> int:
        return len(self.parameter) if self.parameter.ndim > 1 else 0

    @property
    def size(self) -> int:
        return self.rows + self.parameter.numel() // max(self.rows, 1)

    def factors(self) -> torch.Tensor:
        if self.values is None:
            return torch.zeros(self.size, device=self.parameter.device)
        matrix = _sharding.whole(self.values).reshape(max(self.rows, 1), -1).float()
        factors = torch.cat([matrix.mean(1), matrix.mean(0)]) if self.rows else matrix[0]
        return factors / self.bias

    def adopt(self, factors: torch.Tensor) -> None:
        if self.values is None:
            return
        rows, shared = factors[: self.rows], factors[self.rows :] * self.bias
        if self.rows:
            shared = torch.outer(rows / rows.mean().clamp(min=torch.finfo(rows.dtype).tiny), shared)
        own = _sharding.local(self.values)
        least = _sharding.own_rows(self.values, shared.view(self.values.shape))
        own.mul_(_native.KEPT_SHARE_OF_MOMENTS).clamp_(min=least.to(own))


class SecondMoments:
    """`parameters` are in the order of the layout. All processes of a site make the same calls."""

    def __init__(self, inner: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> None:
        groups = {id(p): group for group in inner.param_groups for p in group["params"]}
        self._moments = []
        for parameter in parameters:
            if not parameter.numel() or parameter.is_complex():
                continue
            state, betas = inner.state.get(parameter, {}), groups[id(parameter)].get("betas", ())
            values = state.get("exp_avg_sq")
            if (
                isinstance(values, torch.Tensor)
                and values.shape == parameter.shape
                and values.is_floating_point()
                and len(betas) > 1
                and (bias := 1 - float(betas[1]) ** float(state.get("step", 0))) > 0
            ):
                self._moments.append(_Moment(parameter, values, bias))
            else:
                self._moments.append(_Moment(parameter, None, 1))

    @torch.no_grad()
    def factors(self) -> list[float]:
        """Empty if the optimizer has no second moments."""
        if all(moment.values is None for moment in self._moments):
            return []
        device = self._moments[0].parameter.device
        return torch.cat([moment.factors().to(device) for moment in self._moments]).tolist()

    @torch.no_grad()
    def adopt(self, shared: bytes) -> None:
        """Passes over the factors of other parameters than these."""
        factors = torch.frombuffer(bytearray(shared), dtype=torch.float32)
        sizes = [moment.size for moment in self._moments]
        if len(factors) != sum(sizes):
            return
        parts = factors.to(self._moments[0].parameter.device).split_with_sizes(sizes)
        for moment, part in zip(self._moments, parts, strict=True):
            moment.adopt(part)
