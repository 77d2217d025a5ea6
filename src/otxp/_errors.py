"""The failures that belong to optimal transport."""

import inspect
import traceback
import warnings
from types import FrameType


class InfeasibleError(ValueError):
    """The forbidden pairs (infinite costs) leave no plan with the required marginals."""


class ConvergenceWarning(UserWarning):
    """An iteration stopped before it reached its tolerance."""


def warn_unconverged(message: str) -> None:
    warn(message, ConvergenceWarning)


def warn(message: str, category: type[Warning]) -> None:
    """Warn, naming the first caller outside this package."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), start=2)
    level = max(k for k, (frame, _) in frames if _is_ours(frame))
    warnings.warn(message, category, stacklevel=level)


def _is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").partition(".")[0] == __package__)
