"""Run by test_sharding.py, in processes of its own: JAX fixes its devices when it starts.

With no arguments it uses 4 devices. With an address and a rank it is one of two processes.
"""

import re
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import otxp

N, M = 2048, 384


def largest_array(program):
    """The most entries that any one device holds in one array."""
    shapes = re.findall(r"\b(?:f32|f64|pred|s32)\[([\d,]+)\]", program)
    return max(np.prod([int(size) for size in shape.split(",")]) for shape in shapes)


def check(loss, rows, mesh):
    step = jax.jit(jax.value_and_grad(loss))
    expected_value, expected_gradient = step(rows)
    sharding = NamedSharding(mesh, P("rows"))
    sharded = jax.make_array_from_callback(rows.shape, sharding, rows.__getitem__)
    compiled = step.lower(sharded).compile()
    value, gradient = compiled(sharded)

    assert largest_array(compiled.as_text()) <= N * M // mesh.size
    assert gradient.sharding.is_equivalent_to(sharding, gradient.ndim)
    np.testing.assert_allclose(value.addressable_data(0), expected_value, rtol=1e-6)
    for shard in gradient.addressable_shards:
        np.testing.assert_allclose(shard.data, expected_gradient[shard.index], atol=1e-8)


def check_shard_map(costs, mesh):
    """Each device solves two problems of its own, which take different numbers of steps."""

    def plans(costs):
        return jax.grad(lambda c: otxp.sinkhorn(c, eps=0.05, warn=False).value.sum())(costs)

    found = jax.jit(jax.shard_map(plans, mesh=mesh, in_specs=P("rows"), out_specs=P("rows")))(costs)
    np.testing.assert_allclose(found, otxp.sinkhorn(costs, eps=0.05).plan, atol=3e-6)


def main(address=None, rank=None):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2 if address else 4)
    if address:
        jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    mesh = Mesh(jax.devices(), ("rows",))
    rng = np.random.default_rng(0)
    x, y = rng.random((N, 3)), rng.random((M, 3))

    def of_points(x):
        solution = otxp.sinkhorn(otxp.PointCloud(x, y, stream=True))
        return solution.value + solution.value_linear

    def of_cost(cost):
        solution = otxp.sinkhorn(cost)
        return solution.value + solution.value_linear

    from otxp._backend import jax_

    jax_.CPU_TILE = 2**16  # So that this small problem has several tiles.
    check(of_points, x, mesh)
    if not address:
        check(of_cost, np.sum((x[:, None] - y) ** 2, axis=-1), mesh)
        check_shard_map(rng.random((8, 5, 4)), mesh)
        explicit = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,))
        try:
            of_points(jax.device_put(x, NamedSharding(explicit, P("rows"))))
        except TypeError as error:
            print(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
