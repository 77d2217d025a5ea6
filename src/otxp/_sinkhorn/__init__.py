"""Entropic transport: one loop, the maps that it iterates, and their derivative.

A solve goes from `run` through `solve` and `start` to `loop`, which takes the steps of `iteration`
and `acceleration`. `coupling` reads the plan from the result.
"""
