"""Distances and the divergence: thin layers over the solvers."""
