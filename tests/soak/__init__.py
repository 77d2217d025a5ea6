"""A differential campaign: seeded random calls of otxp, judged against outside references.

From tests/, run ``python -m soak --help``. docs/testing.md gives the method.
"""
