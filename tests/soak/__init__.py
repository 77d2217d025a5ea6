"""A differential campaign: seeded random calls of otxp, judged against outside references.

`draw` makes a `case` from a number. `libraries` puts its arrays on one library, and `calls` calls
otxp. The `judges` compare the outputs with the `references`, and `campaign` sums up.

From tests/, run ``python -m soak --help``. docs/developers/testing.md gives the method.
"""
