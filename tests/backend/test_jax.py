import numpy as np
import pytest
from reference import P_STAR, S, problem

import otxp
from otxp._backend import dispatch

jax = pytest.importorskip("jax")


@pytest.fixture(scope="module")
def compilations():
    """A growing list. Older versions of JAX cannot take a listener back, so this one stays."""
    events = []

    def listen(name, *_, **__):
        events.extend([name] * name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    return events


def test_jit_of_vmap_with_a_traced_eps(on_jax, compilations):
    fn = jax.jit(jax.vmap(lambda c, eps: otxp.sinkhorn(c, eps=eps).value_linear, (0, None)))
    costs, one, two = on_jax([S, 2 * S]), on_jax(1.0), on_jax(2.0)
    compilations.clear()
    values = fn(costs, one), fn(costs, two)
    assert len(compilations) == 1
    on_jax.close(values[0], [0.268941, 0.238406])


def test_eager_calls_compile_once_for_each_shape(on_jax, compilations):
    def call(seed):
        cost, a, b = map(on_jax, problem(seed))
        return otxp.sinkhorn(cost, a, b, eps=0.1 + seed).value, otxp.soft_rank(a, eps=0.1 + seed)

    call(0)
    compilations.clear()
    call(1)
    assert not compilations


def test_clouds_and_solutions_are_pytrees(on_jax):
    solve = jax.jit(jax.vmap(lambda cloud: otxp.sinkhorn(cloud, eps=1.0)))
    points = on_jax([[[0.0], [1.0]], [[5.0], [6.0]]])
    solution = solve(otxp.PointCloud(points, points))
    on_jax.same_plan(solution.plan, [P_STAR, P_STAR])
    on_jax.close(jax.tree.map(lambda x: x[1], solution).value, 0.379885)


def test_a_loop_carries_a_solution_from_outside_it(on_jax):
    def step(solution, cost):
        solution = otxp.sinkhorn(cost, eps=1.0, init=solution)
        return solution, solution.value_linear

    first = otxp.sinkhorn(on_jax(S), eps=1.0)
    on_jax.close(jax.lax.scan(step, first, on_jax([S, 2 * S]))[1], [0.268941, 0.238406])


@pytest.mark.parametrize("shape", [(3, 4), (4, 3)])
@pytest.mark.parametrize("solver", ["sinkhorn", "emd"])
@pytest.mark.long_compile("sinkhorn-shape0", "emd-shape0")
def test_faults_at_zero_weights_while_tracing(on_jax, shape, solver):
    cost = np.full(shape, np.nan)
    cost[:2, :2], cost[2, 0] = S, -np.inf
    a, b = (on_jax(np.arange(n) < 2) / 2 for n in shape)
    solve = otxp.emd if solver == "emd" else lambda *args: otxp.sinkhorn(*args, eps=1.0)
    gradient = jax.jit(jax.grad(lambda cost: solve(cost, a, b).value))(on_jax(cost))
    plan = np.zeros(shape)
    plan[:2, :2] = np.eye(2) / 2 if solver == "emd" else P_STAR
    on_jax.same_plan(gradient, plan)


def test_a_traced_cost_is_not_copied(on_jax):
    cost = on_jax(np.ones((600, 500)))
    program = jax.jit(lambda cost: otxp.sinkhorn(cost, eps=1.0).plan).lower(cost).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1.5 * cost.nbytes


def test_bad_values_give_nan_while_tracing(on_jax):
    @jax.jit
    def status(cost, a, eps):
        solution = otxp.sinkhorn(cost, a, eps=eps, warn=False)
        return solution.converged, (
            solution.value,
            solution.value_linear,
            solution.plan,
            solution.f,
            solution.g,
        )

    half, nan = [0.5, 0.5], np.nan
    for args in [
        ([[0, nan], [1, 0]], half, 1),
        ([[np.inf, np.inf], [1, 0]], half, 1),
        (S, [1.5, -0.5], 1),
        (S, [0.5, 0.6], 1),
        (S, half, -1),
    ]:
        converged, fields = status(*map(on_jax, args))
        assert not converged
        assert all(np.isnan(x).all() for x in fields)


def test_the_warning_comes_through_a_callback(on_jax):
    def value(cost, warn):
        return otxp.sinkhorn(cost, [0.9, 0.1], eps=0.01, max_iter=1, warn=warn).value

    costs = on_jax([S, 2 * S])
    with pytest.warns(otxp.ConvergenceWarning, match="2 of 2 problems"):  # noqa: PT031
        jax.jit(jax.vmap(lambda c: value(c, True)))(costs)
        jax.effects_barrier()
    assert "callback" not in str(jax.make_jaxpr(jax.grad(lambda c: value(c, False)))(costs[0]))


def test_transformations_nest(on_jax):
    def value(cost):
        return otxp.sinkhorn(cost, eps=1.0).value

    hessians = jax.jit(jax.vmap(jax.jacrev(jax.grad(value))))(on_jax([S, S]))
    on_jax.close(hessians[:, 0, 0, 0, 0], [-0.049153] * 2)
    summed = jax.grad(lambda costs: jax.vmap(jax.jit(value))(costs).sum())
    on_jax.close(summed(on_jax([S, S])), [P_STAR] * 2)


def test_the_gradient_of_the_value_solves_nothing(on_jax):
    def loops(transform, field):
        fn = transform(lambda cost: getattr(otxp.sinkhorn(cost, eps=1.0), field))
        return str(jax.make_jaxpr(fn)(on_jax(S))).count("while[")

    assert loops(jax.grad, "value") == loops(jax.jit, "value") < loops(jax.grad, "value_linear")


def test_saved_memory_does_not_depend_on_the_iterations(on_jax):
    def saved(max_iter):
        def plan(cost):
            return otxp.sinkhorn(cost, eps=0.01, max_iter=max_iter, warn=False).plan

        residuals = jax.eval_shape(lambda c: jax.vjp(plan, c)[1], on_jax(problem(0)[0]))
        return sum(x.size for x in jax.tree.leaves(residuals))

    assert saved(10) == saved(1000)


def _loss(x, warn=True):
    """It has a stream with products, a linear solve and fixed steps, on a batch."""
    cloud = otxp.PointCloud(x, np.ones((3, 5)).cumsum(0), stream=True)
    solved, stepped = (otxp.sinkhorn(cloud, eps=4.0, warn=warn, iters=k) for k in (None, 3))
    return (solved.value_linear + stepped.value).sum()


def test_broadcasting_may_be_forbidden_to_the_caller(on_jax):
    x = on_jax(np.ones((2, 4, 5)))
    with jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(jax.grad(_loss), x).shape == x.shape
        assert jax.eval_shape(jax.grad(lambda x: otxp.soft_sort(x).sum()), x).shape == x.shape
        with pytest.raises(ValueError, match="rank_promotion"):
            x + x[0]


def test_shard_map_accepts_every_loop_and_derivative(on_jax):
    """`sharded.py` runs such a program on several devices."""
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], ("i",)), jax.sharding.PartitionSpec("i")

    def local(x):
        by_eps = otxp.sinkhorn(S, eps=x[:, 0, 0], iters=3).value
        return jax.grad(_loss)(x) + by_eps[:, None, None]

    mapped, x = jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec), np.ones((2, 4, 5))
    assert jax.eval_shape(mapped, on_jax(x)).shape == x.shape


def _linear_value(cost, max_iter=1):
    """In one iteration it converges for a constant cost, and not for S."""
    return otxp.sinkhorn(cost, [0.9, 0.1], eps=0.01, max_iter=max_iter).value_linear


def test_an_exported_program_gives_nan_where_it_cannot_warn(on_jax):
    costs = on_jax([np.ones((2, 2)), S])
    program = jax.jit(jax.vmap(jax.value_and_grad(_linear_value)))
    stored = jax.export.export(program)(costs).serialize()
    values, gradients = jax.export.deserialize(stored).call(costs)
    on_jax.close(values[0], 1.0)
    assert np.isfinite(gradients[0]).all()
    assert np.isnan(values[1])
    assert np.isnan(gradients[1]).all()


def test_an_exported_program_keeps_a_right_result_that_would_draw_advice(on_jax):
    """Between two single points, the mass that moves is exp(-cost / (eps + 2 rho))."""
    cost = on_jax([[60.0]])
    program = jax.jit(lambda cost: otxp.sinkhorn(cost, eps=1.0, rho=1.0).plan)
    with pytest.warns(UserWarning, match="mass"):
        jax.block_until_ready(program(cost))
    exported = jax.export.export(program)(cost)
    np.testing.assert_allclose(exported.call(cost), [[np.exp(-20)]], rtol=1e-5)


@pytest.mark.parametrize("debias", [False, True])
def test_a_barycenters_gradient_is_exported(on_jax, debias):
    def loss(cost, measures, weights):
        return otxp.barycenter(cost, measures, weights=weights, eps=0.5, debias=debias)[
            ..., 0
        ].sum()

    given = on_jax(S), on_jax([[[0.3, 0.7], [0.6, 0.4]]] * 3), on_jax([0.5, 0.5])
    exported = jax.export.export(jax.jit(jax.grad(loss, (1, 2))))(*given)
    assert [x.shape for x in exported.out_avals] == [(3, 2, 2), (2,)]


@pytest.fixture
def persistent_cache(tmp_path):
    from jax.experimental.compilation_cache import compilation_cache

    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = [getattr(jax.config, name) for name in names]

    def configure(settings):
        for name, setting in zip(names, settings, strict=True):
            jax.config.update(name, setting)
        compilation_cache.reset_cache()

    configure((str(tmp_path), 0))
    yield tmp_path
    configure(before)


def test_a_program_is_cached_and_gives_nan_where_it_cannot_warn(on_jax, persistent_cache):
    @jax.jit
    def solve(cost):
        loud, quiet = (otxp.sinkhorn(cost, [0.9, 0.1], max_iter=1, warn=w) for w in (True, False))
        return loud.converged, (loud.value, loud.plan, loud.f, loud.g, loud.mass), quiet.plan

    converged, members, last_iterate = solve(on_jax(S))
    assert any("jit_solve" in path.name for path in persistent_cache.iterdir())
    assert not converged
    assert all(np.isnan(x).all() for x in members)
    assert np.isfinite(last_iterate).all()


def test_an_eager_call_warns_without_a_callback(on_jax, monkeypatch):
    monkeypatch.delattr(jax.debug, "callback")
    with pytest.warns(otxp.ConvergenceWarning):
        assert np.isfinite(_linear_value(on_jax(S)))


def test_a_callback_without_the_cpu_platform_names_the_remedy(on_jax, monkeypatch):
    local_devices = jax.local_devices

    def without_cpu(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return local_devices(backend=backend)

    monkeypatch.setattr(jax, "local_devices", without_cpu)
    with pytest.raises(RuntimeError, match="Add cpu to JAX_PLATFORMS, or pass"):
        jax.eval_shape(lambda cost: otxp.sinkhorn(cost, progress=True).value, on_jax(S))
    with pytest.raises(RuntimeError, match="or call this outside of jit"):
        jax.eval_shape(lambda cost: otxp.emd(cost).value, on_jax(S))
    assert "callback" not in jax.jit(lambda cost: _linear_value(cost)).lower(on_jax(S)).as_text()


def test_a_jax_that_would_lose_warnings_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 8, 0))
    monkeypatch.setattr(dispatch, "_by_type", {})
    with pytest.raises(ImportError, match=r"JAX 0\.8\.3 or later"):
        otxp.sinkhorn(jax.numpy.ones((2, 2)))
