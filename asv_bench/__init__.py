"""Benchmarks of otxp and its peers. `groups` defines the cases; asv and `__main__` run them."""
