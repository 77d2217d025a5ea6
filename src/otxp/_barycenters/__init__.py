"""Barycenters: of histograms on a fixed support, and of clouds, with points that may lie anywhere.

The first kind is one more map for the Sinkhorn loop (`fixed_support`), with an implicit
`derivative` and the entry point `run`. The second alternates between solving for plans and moving
the points (`free_support`).
"""
