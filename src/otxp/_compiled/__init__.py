"""Compiled versions of single passes of the portable code, and the dispatch that chooses them.

Portable code names its compiled version as "file.function", and `dispatch` imports that one file on
first need. A compiled version takes plain arrays, and knows nothing of the layers above it. Without
any of them, every result is the same.
"""

from .dispatch import (
    FEWEST_TO_COMPILE,
    WORTHWHILE,
    fused_iterations,
    has_compiled,
    peek_or_view,
    replaceable,
    run_compiled,
    run_detached,
    whole_problem,
)

__all__ = [
    "FEWEST_TO_COMPILE",
    "WORTHWHILE",
    "fused_iterations",
    "has_compiled",
    "peek_or_view",
    "replaceable",
    "run_compiled",
    "run_detached",
    "whole_problem",
]
