"""What all solvers share: `Problem`, and the interfaces `Marginal`, `Cost`, `Kernel`, `Coupling`.

Batch axes lead every array. A vector on the rows has shape (..., n), one on the columns (..., m),
and a number for each problem, such as ``eps``, (..., 1).
"""
