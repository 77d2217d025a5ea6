"""Entropic transport: one loop, the maps that it iterates, and their derivative.

`run` takes a checked `problem` to `solve`, which picks a start and calls `loop`. The loop repeats
the Sinkhorn `iteration`, with steps that `acceleration` proposes. Its result is a `scaling`, from
which `coupling` reads the plan and the values, and to which `derivative` attaches gradients.
With ``iters=``, `unrolled` takes the place of `solve` and `derivative`.
"""
