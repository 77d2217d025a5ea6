"""Gromov-Wasserstein: a loop of transport problems, each on the gradient of a quadratic energy."""
