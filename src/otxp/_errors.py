"""The failures that belong to optimal transport."""

import inspect
import warnings


class InfeasibleError(ValueError):
    """The forbidden pairs (infinite costs) leave no plan with the required marginals."""


class ConvergenceWarning(UserWarning):
    """An iteration stopped before it reached its tolerance."""


def warn_unconverged(message: str) -> None:
    """Warn, naming the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ConvergenceWarning, stacklevel=level)
