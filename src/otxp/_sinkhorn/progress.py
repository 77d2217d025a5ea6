"""The progress bar. It shows the log of the error, from 2, the largest possible, down to tol."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._backend import Array, Host, library

# A compiled program cannot hold a bar and may run many times, so the open bar lives here.
_open: list[Any] = []


def require_tqdm() -> Any:
    try:
        from tqdm import tqdm
    except ImportError as error:
        raise ImportError(
            "progress=True needs tqdm. Install otxp with its 'progress' extra."
        ) from error
    return tqdm


def update_bar(error: Array, eps: Array, tol: float) -> None:
    library(error).report(functools.partial(_show, tol, False), error, eps)


def close_bar(error: Array, eps: Array, tol: float) -> None:
    library(error).report(functools.partial(_show, tol, True), error, eps)


@contextlib.contextmanager
def closing_bar() -> Iterator[None]:
    """Close the bar after an exception, such as Ctrl-C. The next solve would else continue it."""
    try:
        yield
    except BaseException:
        while _open:
            _open.pop().close()
        raise


def _show(tol: float, last: bool, error: Host, eps: Host) -> None:
    if not _open:
        layout = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}{postfix}]"
        _open.append(require_tqdm()(total=1.0, desc="sinkhorn", bar_format=layout))
    bar, worst = _open[0], float(np.max(error, initial=0))
    share = 1.0 if worst <= tol else math.log(2 / min(worst, 2.0)) / math.log(2 / min(tol, 1.0))
    bar.set_postfix_str(
        f"error={worst:.1e}, eps={float(np.max(eps, initial=0)):.2g}", refresh=False
    )
    bar.update(share - bar.n if share > bar.n else 0.0)
    if last:
        _open.pop().close()
