"""A cost that is given as a matrix whose rows are spread over several processes."""

import math

from .._arrays import Array, Team, is_foreign, library, ulp
from .._core.cost import Cost
from .._costs.dense import forbid_faults
from .._costs.sharded import Sharded
from .._errors import Sound, require_matrices
from .checks import spread
from .convert import Arguments
from .form import Form, Outline
from .matrix import Entries, require_mendable


class Shards(Form):
    static = ("team",)
    local: Array
    team: Team

    @classmethod
    def of(cls, cost: object) -> "Shards | None":
        if not is_foreign(cost) or (team := library(cost).team(cost)) is None:
            return None
        if not ulp(cost):
            raise TypeError(f"cost is sharded and has dtype {cost.dtype}. Convert it to a float.")
        return cls(team.local(cost), team)

    def _parts(self) -> dict[str, object]:
        return {"cost": self.local}

    def _outline(self, given: Arguments) -> Outline:
        return Entries(self.local)._outline(given)._replace(n=self.team.n)

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Sound]:
        """Every process sees every fault, so that none goes on alone and waits for the others."""
        lib, local = library(a), spread(given.arrays["cost"], a.shape[:-1], 2)
        require_matrices(local.shape, a)
        total = self.team.sum(lib.xp.sum(lib.constant(local), axis=(-2, -1))[..., None])
        if lib.known(total > -math.inf):
            return Sharded(local, self.team), True
        sound = require_mendable(Sharded(local, self.team), a, b)
        return Sharded(forbid_faults(local), self.team), sound
