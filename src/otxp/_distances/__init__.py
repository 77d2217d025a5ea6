"""Wasserstein distances, closed forms and the Sinkhorn divergence: thin layers over the solvers."""
