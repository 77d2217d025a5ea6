"""torch modules over otxp's functions. Each keeps its keyword arguments, and has no parameters.

An option that is a `torch.nn.Parameter`, such as a learnt eps, is registered and trained.
"""

import inspect
from collections.abc import Callable
from typing import Any

try:
    import torch
except ImportError as error:
    raise ImportError("otxp.nn needs torch. Install otxp with its 'torch' extra.") from error

import otxp

__all__ = [
    "SinkhornLoss",
    "SoftPermutation",
    "SoftQuantile",
    "SoftRank",
    "SoftSort",
    "SoftTopKMask",
]


class _Configured(torch.nn.Module):
    """A module whose attributes are the keyword arguments of ``function``, and may be changed."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        super().__init__()
        signature = inspect.signature(function)
        signature.bind_partial(**options)  # A misspelt name fails now.
        defaults = {
            n: p.default for n, p in signature.parameters.items() if p.kind is p.KEYWORD_ONLY
        }
        self._given, options = tuple(options), defaults | options
        self._function, self._names = function, tuple(options)
        for name, value in options.items():
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                self.register_buffer(name, value)  # So that it follows the module's device.
            else:
                setattr(self, name, value)

    def _call(self, *args: Any, **overrides: Any) -> torch.Tensor:
        options = {name: getattr(self, name) for name in self._names}
        result: torch.Tensor = self._function(*args, **options | overrides)
        return result

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._given)


class _Operator(_Configured):
    def forward(self, x: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
        """Apply the operator to ``x``. ``weights`` may be a 0/1 mask for padding."""
        return self._call(x) if weights is None else self._call(x, weights=weights)


class SoftRank(_Operator):
    """`otxp.soft_rank` with these keyword arguments.

    Examples
    --------
    >>> import torch, otxp.nn
    >>> otxp.nn.SoftRank(eps=0.001)(torch.tensor([3.0, 1.0, 2.0])).round()
    tensor([3., 1., 2.])
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(otxp.soft_rank, **options)


class SoftSort(_Operator):
    """`otxp.soft_sort` with these keyword arguments."""

    def __init__(self, **options: Any) -> None:
        super().__init__(otxp.soft_sort, **options)


class SoftPermutation(_Operator):
    """`otxp.soft_permutation` with these keyword arguments."""

    def __init__(self, **options: Any) -> None:
        super().__init__(otxp.soft_permutation, **options)


class SoftTopKMask(_Operator):
    """`otxp.soft_topk_mask` with this ``k`` and these keyword arguments."""

    def __init__(self, k: Any, **options: Any) -> None:
        super().__init__(otxp.soft_topk_mask, k=k, **options)


class SoftQuantile(_Operator):
    """`otxp.soft_quantile` with this ``q`` and these keyword arguments."""

    def __init__(self, q: Any, **options: Any) -> None:
        super().__init__(otxp.soft_quantile, q=q, **options)


class SinkhornLoss(_Configured):
    """`otxp.sinkhorn_divergence` between two clouds of points, with these keyword arguments.

    ``metric`` and ``stream`` are those of `otxp.PointCloud`. There is one loss for each problem of
    a batch.

    Examples
    --------
    >>> import torch, otxp.nn
    >>> otxp.nn.SinkhornLoss(eps=1.0)(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 3.0])).round()
    tensor(4.)
    """

    def __init__(
        self, *, metric: Any = "sqeuclidean", stream: bool | None = None, **options: Any
    ) -> None:
        super().__init__(otxp.sinkhorn_divergence, **options)
        otxp.PointCloud((), (), metric=metric, stream=stream)  # A bad metric fails now.
        self.metric, self.stream = metric, stream

    def forward(
        self,
        x: torch.Tensor,
        y: torch.Tensor,
        a: torch.Tensor | None = None,
        b: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The divergence between the points ``x`` with weights ``a``, and ``y`` with ``b``."""
        return self._call(otxp.PointCloud(x, y, metric=self.metric, stream=self.stream), a, b)
