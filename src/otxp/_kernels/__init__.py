"""Faster ways to the results of portable functions, and the one gate that chooses them.

Portable code marks a function as `replaceable`. A file here gives its twin with `replaces`, and
one line in `catalogue` imports that file. Without any of them, every result is the same.
"""

from .gate import FEWEST_TO_COMPILE, glance, opaque, replaceable, whole_problem

__all__ = ["FEWEST_TO_COMPILE", "glance", "opaque", "replaceable", "whole_problem"]
