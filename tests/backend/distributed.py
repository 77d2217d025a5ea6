"""One of two processes that share a cost by rows. Arguments: a file to meet in, and the rank."""

import datetime
import itertools
import math
import pickle
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import otxp

FIELDS = ["plan", "log_plan", "f", "g", "value", "value_linear", "value_entropy", "marginal_b"]


def sharded(x, axis=-2):
    return distribute_tensor(x.detach(), mesh, [Shard(x.ndim + axis)])


def results(cost, a, b, v, **options):
    """All that a solution gives, and the gradients of some of it."""
    cost, a = cost.requires_grad_(), a.clone().requires_grad_()
    solution = otxp.sinkhorn(cost, a / a.sum(), b, **options)
    found = [getattr(solution, name) for name in FIELDS]
    found += [solution.T.top_k(2)[1], solution.rows([4, 0]), solution.T.plan]
    found += [solution.table(np.arange(len(a)) % 2, np.arange(len(v)) % 3)]
    found += [solution.project(v), solution.apply_transpose(solution.apply(v))]
    if isinstance(cost, DTensor):
        assert found[0].placements == cost.placements
        found = [x.full_tensor() for x in found]
    loss = found[0].sin().sum() + found[4].sum() + found[-2].square().sum()
    gradients = torch.autograd.grad(loss, (cost, a))
    gradients = [x.full_tensor() if isinstance(x, DTensor) else x for x in gradients]
    return [*found, *gradients, solution.converged, solution.eps]


def agree_with_one_process():
    rng = np.random.default_rng(0)
    settings = [{"tol": 1e-11}, {"tol": 1e-11, "rho": 0.5, "eps": 0.02}, {"iters": 7, "eps": 0.1}]
    settings += [{"iters": 3, "eps": eps, "check": False} for eps in (0.1, 1e4)]
    settings += [
        {"tol": 1e-11, "mass": 0.7, "eps": 0.05},
        {"iters": 2, "eps": 0.3, "relative": "median"},
    ]
    for shape, options in zip(itertools.cycle([(2, 5, 14), (9, 4)]), settings):
        sizes = shape, shape[-2], shape[-1], shape[-1]
        cost, a, b, v = (torch.tensor(rng.random(size) + 0.2) for size in sizes)
        cost[..., 0, 1], cost[..., -1, 2], a[-1], b = math.inf, math.nan, 0.0, b / b.sum()
        actual = results(sharded(cost), a, sharded(b, -1), sharded(v, -1), **options)
        expected = results(cost, a, b, v, **options)
        # Each run misplaces at most tol of the mass, or the rounding of its sums. Logs and averages
        # divide that by a point's weight; potentials multiply it by eps, and gradients divide.
        misplaced = options.get("tol", max(shape) * torch.finfo(cost.dtype).eps)
        lightest, eps = min(a[:-1].min() / a.sum(), b.min()), expected[-1]
        bound = float(2 * misplaced / lightest * max(eps.max(), 1 / eps.min()))
        torch.testing.assert_close(actual, expected, atol=bound, rtol=0)


def reduce_one_vector_a_step():
    cost = sharded(torch.rand(300, 200, generator=torch.Generator().manual_seed(0)))

    def counted(**options):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            solution = otxp.sinkhorn(cost, eps=0.01, **options)
            assert solution.plan.to_local().shape == (150, 200)
        assert max(call.args[0].numel() for call in spy.call_args_list) <= 3 * 300
        return spy.call_count, solution

    assert counted(iters=3)[0] == counted(iters=2)[0] + 1
    calls, solution = counted()
    assert solution.converged
    assert calls <= solution.n_iter + 9
    assert counted(init=solution)[1].n_iter == 1


def raise_together():
    cost = torch.ones(4, 3)
    cost[3, 1] = math.nan
    with pytest.raises(ValueError, match=r"cost\[3, 1\] is nan"):
        otxp.sinkhorn(sharded(cost))
    assert otxp.sinkhorn(sharded(cost), eps=1, iters=2, check=False).plan.to_local().isnan().all()
    for placement in Shard(1), Replicate():
        with pytest.raises(ValueError, match="only its rows"):
            otxp.sinkhorn(distribute_tensor(cost, mesh, [placement]))
    with pytest.raises(ValueError, match="not cut as"):
        otxp.sinkhorn(DTensor.from_local(cost[: 2 + dist.get_rank()], mesh, [Shard(0)]))
    with pytest.raises(ValueError, match="differs between"):
        otxp.sinkhorn(sharded(cost[:2]), eps=1 + dist.get_rank())
    with pytest.raises(ValueError, match="processes hold no row"):
        otxp.sinkhorn(sharded(cost[:1]))
    for call in otxp.emd, otxp.soft_rank, lambda x: otxp.sinkhorn(otxp.PointCloud(x, x)):
        with pytest.raises(TypeError, match="is a DTensor"):
            call(sharded(cost))
    with pytest.raises(TypeError, match="other processes"):
        pickle.dumps(otxp.sinkhorn(sharded(cost[:2])))
    large = sharded(torch.zeros(601, 500))
    solution = otxp.sinkhorn(large, eps=1.0, iters=1)
    assert solution.plan.full_tensor().sum() == pytest.approx(1, 1e-4)
    large.to_local()[0, 0] = dist.get_rank()  # Only one process changes its rows.
    with pytest.raises(RuntimeError, match="changed in place"):
        solution.plan  # noqa: B018


if __name__ == "__main__":
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", patience, 2, int(sys.argv[2]))
    mesh = init_device_mesh("cpu", (2,))
    agree_with_one_process()
    reduce_one_vector_a_step()
    raise_together()
    dist.barrier()  # A process that leaves while the other still talks to it may abort.
    dist.destroy_process_group()
