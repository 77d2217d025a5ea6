"""Gromov-Wasserstein: a sequence of transport problems, each on the gradient of a quadratic energy.

`problem` defines the energy and poses one step. `entropic` takes the steps with the Sinkhorn
solver, and `frank_wolfe` with the network simplex, from the starts that `exact` chooses. `run` has
an entry point for each, on which `collections` builds the functions of many spaces.
"""
