"""Compiled versions of portable functions, and the dispatch that chooses them.

Portable code marks a function as `replaceable`. A file here registers its compiled version with
`replaces`, and one line in `catalogue` imports that file. Without them, every result is the same.
"""

from .dispatch import FEWEST_TO_COMPILE, peek_or_view, replaceable, run_detached, whole_problem

__all__ = ["FEWEST_TO_COMPILE", "peek_or_view", "replaceable", "run_detached", "whole_problem"]
