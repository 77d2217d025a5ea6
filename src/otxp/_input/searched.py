"""Leave a cloud unformed if the exact solver would rather search its points."""

from .._arrays import Array, replace
from .._core.cost import Cost
from .._costs.metrics import METRICS
from .._errors import Sound
from .._exact.spatial import is_searched
from .convert import Arguments
from .form import Form
from .points import Points


class _PointsForSimplex(Points):
    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Sound]:
        x = given.arrays["x"]
        dimension = x.shape[-1] if x.ndim > 1 else 1
        searched = is_searched(a.shape[-1], b.shape[-1], dimension, METRICS[str(self.metric)])
        return Points._cost(replace(self, stream=searched or None), given, a, b)


def for_simplex(form: Form) -> Form:
    if isinstance(form, Points) and form.stream is None and isinstance(form.metric, str):
        return _PointsForSimplex(form.x, form.y, form.metric, None)
    return form
