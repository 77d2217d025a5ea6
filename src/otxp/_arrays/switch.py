"""The environment variable OTXP_KERNELS, which is for tests, benchmarks and bug reports."""

import os


def kernels_wanted(pays: bool = True) -> bool:
    """Whether to take a host-only shortcut, given whether it ``pays`` at this size."""
    setting = os.environ.get("OTXP_KERNELS", "")
    if setting not in ("", "none", "all"):
        raise ValueError(f"OTXP_KERNELS is {setting!r}, but must be 'none' or 'all', or be unset.")
    return setting == "all" if setting else pays
