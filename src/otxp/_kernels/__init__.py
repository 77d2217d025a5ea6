"""Faster ways to the results of portable functions, and the one gate that chooses them.

Portable code marks a function as `replaceable`. A file here gives its twin with `replaces`, and
one line in `catalogue` imports that file. Without any of them, every result is the same.
"""

from .gate import glance, opaque, replaceable

__all__ = ["glance", "opaque", "replaceable"]
