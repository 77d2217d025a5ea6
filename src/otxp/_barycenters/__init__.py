"""Barycenters: of histograms on a fixed support, of clouds of free points, and of Gaussians.

The first kind is one more map for the Sinkhorn loop (`fixed_support`), with an implicit
`derivative` and the entry point `run`; without an entropy it is a linear program (`exact`). The
second alternates between solving for plans and moving the points (`free_support`). The third does
the same with rotations and a factor of the covariance (`gaussian`).
"""
