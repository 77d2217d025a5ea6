"""`python -m otxp.precompile`."""

from . import precompile

if __name__ == "__main__":
    precompile()
