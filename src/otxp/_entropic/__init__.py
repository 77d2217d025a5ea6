"""Entropic transport.

`iteration` is Sinkhorn's map and `driver` runs it to a tolerance. Neither knows of derivatives:
`coupling` writes the plan in terms of their result, and `derivative` says how that result moves.
"""
