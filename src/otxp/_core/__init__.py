"""The nouns that all solvers share: `Problem`, `Marginal`, `Cost`, `Kernel` and `Coupling`.

Batch axes lead every array. A vector on rows is (..., n), one on columns is (..., m), and a number
per problem, such as ``eps``, is (..., 1).
"""
