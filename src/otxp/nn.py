"""torch modules for otxp's losses and for its ranking and sorting operators.

Each module keeps the keyword arguments that you give it, and passes them to its function. It has no
trainable parameters, unless you pass a `torch.nn.Parameter`, such as an eps to be learnt.
"""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

try:
    import torch
except ImportError as error:
    raise ImportError("otxp.nn needs torch. Install otxp with its 'torch' extra.") from error

import otxp

from ._api import advice
from ._api.public import explained, short_signature
from ._storage import format1
from ._storage.format import FORMAT, State, require_readable

__all__ = [
    "SinkhornLoss",
    "SoftPermutation",
    "SoftQuantile",
    "SoftRank",
    "SoftSort",
    "SoftTopKMask",
]


def __dir__() -> list[str]:
    return __all__


class _Configured(torch.nn.Module):
    """A module whose attributes are the keyword arguments of its function, and may be changed."""

    _function: ClassVar[Callable[..., Any]]
    _version = FORMAT  # torch writes this number into a state dict.

    @explained
    def __init__(self, **options: Any) -> None:
        super().__init__()
        signature = short_signature(type(self)._function)
        # A name that the function lacks is refused now, and not at the first forward pass.
        if unknown := [key for key in options if key not in signature.parameters]:
            name, known = type(self).__name__, list(signature.parameters)
            raise TypeError("\n".join(advice.for_keyword(name, key, known) for key in unknown))
        self._configure(tuple(options), self._defaults() | options)

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        parameters = inspect.signature(cls._function).parameters
        return {name: p.default for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}

    def _configure(self, given: tuple[str, ...], options: dict[str, Any]) -> None:
        self._given, self._names = given, tuple(dict.fromkeys([*self._defaults(), *given]))
        for name, value in options.items():
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                self.register_buffer(name, value)  # So that it follows the module's device.
            else:
                setattr(self, name, value)

    def _call(self, *args: Any, **overrides: Any) -> torch.Tensor:
        options = {name: getattr(self, name) for name in self._names}
        result: torch.Tensor = type(self)._function(*args, **options | overrides)
        return result

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._given)

    def __getstate__(self) -> State:
        module = super().__getstate__()  # type: ignore[no-untyped-call]
        del module["_names"]
        return {"format": FORMAT, "given": module.pop("_given"), "module": module}

    def __setstate__(self, state: State) -> None:
        require_readable(self, state.get("format", 1))
        state = state if "format" in state else format1.module_state(state)
        super().__setstate__(state["module"])  # type: ignore[no-untyped-call]
        # An option that is newer than the file takes its default.
        newer = {name: x for name, x in self._defaults().items() if not hasattr(self, name)}
        self._configure(state["given"], newer)

    def _load_from_state_dict(
        self, state_dict: State, prefix: str, local_metadata: State, *args: Any, **kwargs: Any
    ) -> None:
        require_readable(self, local_metadata.get("version", 1))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)


class _Operator(_Configured):
    @explained
    def forward(self, x: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
        """Apply the operator to ``x``. ``weights`` may be a 0/1 mask for padding."""
        return self._call(x) if weights is None else self._call(x, weights=weights)


class SoftRank(_Operator):
    """Differentiable ranks. It takes the keyword arguments of `otxp.soft_rank`.

    Examples
    --------
    >>> import torch, otxp.nn
    >>> otxp.nn.SoftRank(eps=0.001)(torch.tensor([3.0, 1.0, 2.0])).round()
    tensor([3., 1., 2.])
    """

    _function = otxp.soft_rank


class SoftSort(_Operator):
    """Differentiable sorting. It takes the keyword arguments of `otxp.soft_sort`."""

    _function = otxp.soft_sort


class SoftPermutation(_Operator):
    """A soft permutation matrix. It takes the keyword arguments of `otxp.soft_permutation`."""

    _function = otxp.soft_permutation


class SoftTopKMask(_Operator):
    """A differentiable top-k mask. It takes ``k`` and the options of `otxp.soft_topk_mask`."""

    _function = otxp.soft_topk_mask

    @explained
    def __init__(self, k: Any, **options: Any) -> None:
        super().__init__(k=k, **options)


class SoftQuantile(_Operator):
    """Differentiable quantiles. It takes ``q`` and the options of `otxp.soft_quantile`."""

    _function = otxp.soft_quantile

    @explained
    def __init__(self, q: Any, **options: Any) -> None:
        super().__init__(q=q, **options)


class SinkhornLoss(_Configured):
    """The Sinkhorn divergence between two sets of points, as a training loss.

    Call it on points of shapes (..., n, d) and (..., m, d). It returns one loss for each problem of
    the batch, of shape (...), and does not average them.

    Each row is one point. So a batch of images of shape (16, 28, 28) is read as 16 sets of 28
    points in 28 dimensions, and the loss does not compare the images. To compare images, pass them
    as weights on an `otxp.Grid`, as in the second example.

    Parameters
    ----------
    metric, stream
        As in `otxp.PointCloud`.
    **options
        The keyword arguments of `otxp.sinkhorn_divergence`. Give ``eps`` when you train, because
        its default changes with the data.

    Examples
    --------
    >>> import torch, otxp.nn
    >>> otxp.nn.SinkhornLoss(eps=1.0)(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 3.0])).round()
    tensor(4.)

    For images, call the function with a grid. Each image must be non-negative, and sum to the same
    total as the one that it is compared with:

    >>> images, others = torch.zeros(2, 3, 8, 8)  # Two batches of three images.
    >>> images[:, 0, 0] = others[:, 3, 4] = 1
    >>> grid = otxp.Grid(torch.arange(8.0), torch.arange(8.0))
    >>> otxp.sinkhorn_divergence(grid, images, others, eps=1.0).round()
    tensor([25., 25., 25.])
    """

    _function = otxp.sinkhorn_divergence

    @explained
    def __init__(
        self, *, metric: Any = "sqeuclidean", stream: bool | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        otxp.PointCloud((), (), metric=metric, stream=stream)  # A bad metric fails now.
        self.metric, self.stream = metric, stream

    @explained
    def forward(
        self,
        x: torch.Tensor,
        y: torch.Tensor,
        a: torch.Tensor | None = None,
        b: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The divergence between the points ``x`` with weights ``a``, and ``y`` with ``b``."""
        return self._call(otxp.PointCloud(x, y, metric=self.metric, stream=self.stream), a, b)
