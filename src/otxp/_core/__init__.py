"""The nouns that all solvers share."""
