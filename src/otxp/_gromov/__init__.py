"""Gromov-Wasserstein: a sequence of transport problems, each on the gradient of a quadratic energy.

`problem` defines the energy and poses one step. `entropic` takes the steps with the Sinkhorn
solver, and `exact` with the network simplex. `run` has an entry point for each.
"""
