"""Leave a cloud unformed until eps and tol tell whether a lattice would be faster."""

from .._arrays import Array
from .._core.cost import Cost
from .._costs.cheapest import Undecided, may_wait
from .._errors import Sound
from .convert import Arguments, convert
from .form import Form
from .points import Points, cost_between


class _OpenPoints(Points):
    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Sound]:
        x, y, sound = self._checked(given, a, b)
        cost, fine = self._between(x, y, a, b, few_passes=False)
        return cost, sound & fine

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Sound]]:
        x, y, _ = self._checked(convert(self._parts(), a=a), a, b)
        return [self._between(p, p, w, w, few_passes=True) for p, w in ((x, a), (y, b))]

    def _between(
        self, x: Array, y: Array, a: Array, b: Array, *, few_passes: bool
    ) -> tuple[Cost, Sound]:
        waits = may_wait(x, y, self.metric)
        cost, sound = cost_between(x, y, a, b, self.metric, waits or None, few_passes=few_passes)
        return Undecided.assemble(vars(cost)) if waits else cost, sound


def left_open(form: Form) -> Form:
    """For a call that solves to a tolerance."""
    if isinstance(form, Points) and form.stream is None:
        return _OpenPoints(form.x, form.y, form.metric, None)
    return form
