"""A cost that is given as a matrix whose rows are spread over several processes."""

import math

import numpy as np

from .._arrays import Array, Team, is_foreign, library, ulp
from .._core.checksum import kept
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
        lib, local = library(a), kept(given.arrays["cost"], (*a.shape, b.shape[-1]))
        local = spread(local, a.shape[:-1], 2)
        require_matrices(local.shape, a, held=1)
        if lib.checks:
            self._require_agreement(given, a)
        total = self.team.sum(lib.xp.sum(lib.constant(local), axis=(-2, -1))[..., None])
        if lib.known(total > -math.inf):
            return Sharded(local, self.team), True
        sound = require_mendable(Sharded(local, self.team), a, b)
        return Sharded(forbid_faults(local), self.team), sound

    def _require_agreement(self, given: Arguments, like: Array) -> None:
        """By one all-reduce whose size depends on nothing that could differ."""
        lib, team = library(like), self.team
        xp, shared = lib.xp, [x for name, x in given.arrays.items() if name != "cost"]
        fits = self.local.shape[-2] == team.rows.stop - team.rows.start
        sizes = [lib.full((1,), x, like) for x in (fits, team.n, math.prod(self.local.shape[:-2]))]
        signs = xp.concat([*sizes, sum(map(_fingerprint, shared), 0 * sizes[0])])
        least = lib.to_numpy(team.least(xp.concat([signs, -signs])))
        if not least[0] or np.any(least[:3] != -least[4:7]):
            raise ValueError(
                "cost's rows are not cut as torch.chunk would cut them. If their numbers differ "
                "between processes, pass shape= and stride= to DTensor.from_local."
            )
        if not np.isclose(least[3], -least[7], atol=0, equal_nan=True):
            raise ValueError(
                "a, b, eps or rho differs between the processes. Beside a sharded cost, pass the "
                "same whole arrays everywhere, or DTensors."
            )


def _fingerprint(x: Array) -> Array:
    lib = library(x)
    flat = lib.xp.reshape(lib.constant(x), (-1,))
    flat = lib.xp.where(lib.xp.isfinite(flat), flat, 0.0)
    return lib.dot(flat, 2 + lib.xp.cos(lib.arange(flat.shape[0], x, x.dtype)))
