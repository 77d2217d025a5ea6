"""What a benchmark is: a problem, the error to reach, those who try, and the targets."""

from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec

NAMES = {
    "hand": "by hand,",
    "pot": "POT",
    "ott": "OTT",
    "scipy": "SciPy",
    "geomloss": "GeomLoss",
    "flash": "flash-sinkhorn",
    "released": "earlier release",
}


@dataclass(frozen=True)
class Entry:
    """A contestant: ``solver`` names a function in `solvers`, which is given ``setting``."""

    solver: str
    library: str = "numpy"
    setting: dict = field(default_factory=dict)
    variant: str = ""  # Tells apart entries that share a package and a library.
    factor: float = 1.0  # Its own stopping threshold, over the case's `tol`.
    adjust: bool = True  # Whether the threshold is corrected by the error that it gave.
    needs: str | None = None  # An optional package, without which the entry is left out.
    counted: bool = True  # False for another operator, whose error means nothing here.
    limit: float | None = None  # In place of the case's.
    kernels: str = ""  # The value of OTXP_KERNELS.

    @property
    def package(self):
        module, name = self.solver.split(".")
        package = name if module == "programs" else module.partition("_")[0]
        return NAMES.get(package, package)

    @property
    def label(self):
        return f"{self.package} {self.library} {self.variant}".strip()

    @property
    def available(self):
        return all(find_spec(name) for name in (self.library, self.needs) if name)

    def load(self):
        """Import all that the entry uses, and return its function."""
        module, name = self.solver.split(".")
        import_module(self.library)
        return getattr(import_module(f".solvers.{module}", __package__), name)


@dataclass(frozen=True)
class Case:
    """``problem(**inputs)``, to be solved to the error ``tol`` by each of ``entries``."""

    problem: type
    inputs: dict
    tol: float
    entries: list
    targets: list = field(default_factory=list)
    other_tols: dict = field(default_factory=dict)  # For errors that `tol` does not govern.
    limit: float = 20.0  # Seconds after which a peer's call is cut off.
    budget: float = 0.7  # Seconds of repeats. With 0, each entry is called once.
    pause: float = 0.25  # Seconds for the last call's BLAS and OpenMP threads to stop spinning.
    memory: bool = False  # Whether each entry gets a fresh process, and its peak is read.
    confirm: bool = False  # Whether to measure again, and for longer, after a miss.
    note: str = ""

    @property
    def name(self):
        words = [
            value if isinstance(value, str) else key if value is True else f"{key}={value}"
            for key, value in self.inputs.items()
            if value is not False
        ]
        return " ".join([*words, self.note]).strip()

    def excess(self, errors):
        """The worst error over its tolerance: at most 1 for an answer that counts."""
        ratios = [error / self.other_tols.get(name, self.tol) for name, error in errors.items()]
        return max(ratio if ratio >= 0 else float("inf") for ratio in ratios)
