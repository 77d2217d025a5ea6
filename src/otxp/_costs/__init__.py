"""Costs. Each kind answers the solvers' few questions in its own way."""
