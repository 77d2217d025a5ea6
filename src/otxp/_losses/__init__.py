"""Distances between measures, and averages of measures: thin layers over the solvers."""
