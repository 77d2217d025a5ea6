import numpy as np
import pytest
from reference import P_STAR, S, problem

import otxp

torch = pytest.importorskip("torch")


def corner(cost):
    return otxp.sinkhorn(cost, eps=1.0).plan[0, 0]


def test_func_transformations(on_torch):
    from torch.func import grad, jacrev, vmap

    costs, slope = on_torch([S, S]), 0.049153 * (2 * S - 1)
    on_torch.close(vmap(corner)(costs), [P_STAR[0, 0]] * 2)
    on_torch.close(vmap(grad(corner))(costs), [slope] * 2)
    on_torch.close(grad(lambda costs: vmap(corner)(costs).sum())(costs), [slope] * 2)
    hessian = jacrev(grad(lambda c: otxp.sinkhorn(c, eps=1.0).value))(costs[0])
    on_torch.close(hessian[0, 0], slope)
    rows = on_torch([[3.0, 1.0, 2.0], [1.0, 5.0, 4.0]])
    on_torch.close(vmap(lambda x: otxp.soft_rank(x, eps=1e-3))(rows), [[3, 1, 2], [1, 3, 2]], 1e-3)
    many = on_torch(np.random.default_rng(0).normal(size=(2, 200)))
    on_torch.close(vmap(otxp.soft_sort)(many), otxp.soft_sort(on_torch.numpy(many)), 1e-4)
    with pytest.raises(ValueError, match="nan"):
        vmap(corner)(on_torch([S, S * np.nan]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_through_a_converged_solve_raises(on_torch):
    with pytest.raises(NotImplementedError):
        torch.func.jvp(corner, (on_torch(S),), (on_torch(S),))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        corner(torch.autograd.forward_ad.make_dual(on_torch(S), on_torch(S)))


def test_fields_are_read_in_the_grad_mode_of_the_solve(on_torch):
    cost = on_torch(S).requires_grad_()
    tracked = otxp.sinkhorn(cost, eps=1)
    with torch.no_grad():
        untracked, late = otxp.sinkhorn(cost, eps=1), tracked.plan
        with pytest.raises(ValueError, match="eps"):
            otxp.sinkhorn(cost, eps=-1)
        assert not torch.is_grad_enabled()
        assert not otxp.soft_sort(cost).requires_grad
    assert late.requires_grad
    assert not untracked.plan.requires_grad
    assert cost.requires_grad
    with torch.inference_mode():
        on_torch.same_plan(otxp.sinkhorn(cost * 1, eps=1).plan, P_STAR)


@pytest.mark.parametrize("stream", [False, True])
def test_an_optimiser_step_does_not_change_a_solution(on_torch, stream):
    x, a, eps = (on_torch(v).requires_grad_() for v in ([0.0, 1.0], [0.5, 0.5], 1.0))
    solution = otxp.sinkhorn(otxp.PointCloud(x, [0.0, 1.0], stream=stream), a, eps=eps)
    with torch.no_grad():
        for leaf in (x, a, eps):
            leaf.mul_(3)
    on_torch.same_plan(solution.plan, P_STAR)
    loss = solution.value
    loss += 1
    loss.backward()
    on_torch.close(x.grad, [-2 * P_STAR[0, 1], 2 * P_STAR[0, 1]])


def test_autocast_does_not_reach_inside():
    x, y = torch.tensor(np.random.default_rng(0).random((2, 9, 6)), dtype=torch.float32)

    def gradient():
        leaf = x.clone().requires_grad_()
        loss = otxp.sinkhorn(otxp.PointCloud(leaf, y), eps=0.05).value_linear
        return torch.autograd.grad(loss, leaf)[0]

    with torch.autocast("cpu"):
        inside = gradient()
        assert torch.is_autocast_enabled("cpu")
    torch.testing.assert_close(inside, gradient())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")
def test_a_compiled_model_is_right_and_compiles_once():
    import otxp.nn

    rank, distance = otxp.nn.SoftRank(), otxp.nn.SinkhornLoss(eps=0.1)
    graphs = []

    def model(w, x):
        solution = otxp.sinkhorn(otxp.PointCloud(x * w, x), eps=0.1)
        return (rank(x @ w) * x[:, 0]).sum() + distance(x * w, x) + solution.value_linear

    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    counts = []
    for x in torch.tensor(np.random.default_rng(0).random((4, 6, 2))):
        w = torch.tensor([1.5, -0.5], dtype=x.dtype, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(fn(w, x), w) for fn in (compiled, model)))
        counts.append((len(graphs), torch._dynamo.utils.counters["frames"]["total"]))
    assert counts[0][0] > 0
    assert len(set(counts)) == 1


def test_saved_memory_does_not_depend_on_the_iterations(on_torch):
    def saved(eps):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()) or x, lambda x: x
        ):
            solution = otxp.sinkhorn(on_torch(problem(0, 140, 135)[0]).requires_grad_(), eps=eps)
            assert solution.plan.requires_grad
        return int(solution.n_iter), sum(sizes)

    (few, small), (many, large) = saved(1.0), saved(1e-4)
    assert many > 20 * few
    assert small == large


def test_a_device_is_waited_for_once_in_several_iterations(monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "none")
    cost, waits = torch.tensor(problem(0, 140, 135)[0]), []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, fn, types, args=(), kwargs=None):
            waits.extend(
                [fn] * (fn.__name__ in {"__bool__", "item", "numpy", "nonzero", "__float__"})
            )
            return fn(*args, **kwargs or {})

    with Counting():
        solution = otxp.sinkhorn(cost, eps=1e-4)
    assert 0 < len(waits) < 30 + int(solution.n_iter) / 4  # Validation and each stage wait too.


def test_modules():
    import otxp.nn

    x, mask = torch.tensor([3.0, 1.0, 2.0, 9.0]), torch.tensor([1, 1, 1, 0])
    expected = {
        otxp.nn.SoftRank(eps=0, descending=True): [1.0, 3, 2, 0],
        otxp.nn.SoftSort(eps=0): [1.0, 2, 3, 0],
        otxp.nn.SoftTopKMask(2, eps=0): [1.0, 0, 1, 0],
        otxp.nn.SoftQuantile([0.25], eps=0): [1.5],
        otxp.nn.SoftPermutation(eps=0): np.eye(4)[[2, 0, 1, 3]] * mask.numpy()[:, None],
    }
    for module, values in expected.items():
        np.testing.assert_allclose(module(x, mask), values)
    learnt = otxp.nn.SoftRank(eps=torch.nn.Parameter(torch.tensor(0.1)))
    learnt(x)[3].backward()
    assert next(learnt.parameters()).grad < 0  # More blur lowers the top rank.
    cooled = otxp.nn.SoftRank()
    cooled.eps = 0
    assert cooled(x).tolist() == [3, 1, 2, 4]
    with pytest.raises(TypeError, match="epsilon"):
        otxp.nn.SoftRank(epsilon=0.1)


def test_backward_in_inference_mode(on_torch):
    x = on_torch([[0.0], [1.0]]).requires_grad_()
    cloud = otxp.PointCloud(x, [[2.0], [3.0]])
    loss = otxp.emd(cloud).value + otxp.sinkhorn_divergence(cloud, eps=0.5)
    with torch.inference_mode():
        loss.backward()
    on_torch.close(x.grad, [[-4], [-4]], 1e-4)


def test_backward_through_a_plan_in_inference_mode(on_torch):
    cost = on_torch(S).requires_grad_()
    loss = corner(cost)
    with torch.inference_mode():
        loss.backward()
    on_torch.close(cost.grad, 0.049153 * (2 * S - 1))
