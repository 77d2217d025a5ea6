"""The public functions and classes: a signature, a docstring and a few calls each."""
