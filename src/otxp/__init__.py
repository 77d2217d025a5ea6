"""Optimal transport on NumPy, CuPy, torch and JAX arrays."""
