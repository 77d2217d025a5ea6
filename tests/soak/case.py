"""What one case of the campaign consists of."""

import dataclasses

import numpy as np

WIDE = np.longdouble


@dataclasses.dataclass
class Case:
    """One call. ``problems`` holds, for each problem of the batch, its arrays by name."""

    number: int
    function: str
    library: str
    kernels: str | None = None  # The value of OTXP_KERNELS.
    dtype: str = "float64"
    batch: tuple = ()
    kind: str = "matrix"  # Or "cloud", "grid", or "values" for the sorting operators.
    problems: list = dataclasses.field(default_factory=list)
    shared: tuple = ()  # The arrays that are passed once, and broadcast over the batch.
    options: dict = dataclasses.field(default_factory=dict)  # Keywords that are passed as they are.
    how: dict = dataclasses.field(default_factory=dict)  # Other choices in making the call.
    gradient: tuple | None = None  # An output, and the input that it is differentiated for.
    flaw: str | None = None  # What was made invalid on purpose, so that there is no answer.
    form: int | None = None  # JAX cases of one form share their shapes, options and programs.

    @property
    def ulp(self):
        return float(np.finfo(self.dtype).eps)

    @property
    def on_lattice(self):
        """Whether a cloud gets a lattice if it can have one. JAX would compile again."""
        return bool(self.how.get("stream")) and self.form is None and self.number % 5 < 3

    @property
    def sampled(self):
        """Whether a streamed cost is solved by samples, as a large one would be."""
        return bool(self.how.get("stream")) and self.form is None and self.number % 5 == 3

    @property
    def factored(self):
        """Whether a sparse cost is solved by sparse factors, as a large and hard one would be."""
        return bool(self.how.get("sparse")) and self.number % 2 == 0

    @property
    def tol(self):
        return self.options.get("tol") or (1e-4 if self.dtype == "float32" else 1e-6)

    def arrays(self):
        """The inputs with their batch axes."""
        return {
            name: first
            if name in self.shared
            else np.stack([p[name] for p in self.problems]).reshape(self.batch + first.shape)
            for name, first in self.problems[0].items()
        }

    def wide(self, index):
        """One problem's inputs, exactly as otxp gets them, in long double."""
        return {name: x.astype(WIDE) for name, x in self.problems[index].items()}

    def title(self):
        shapes = {name: x.shape for name, x in self.problems[0].items()}
        fields = vars(self) | {"problems": shapes, "how": {k: x for k, x in self.how.items() if x}}
        return ", ".join(f"{name}={x}" for name, x in fields.items() if x or x == 0)

    def describe(self):
        with np.printoptions(threshold=100_000, floatmode="unique", linewidth=100):
            return "\n".join([self.title(), *(f"{k} = {x!r}" for k, x in self.arrays().items())])
