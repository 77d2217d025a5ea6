"""Stored objects: old files open, new ones name nothing private, and copies still work."""

import copy
import gzip
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stored_cases import CASES, COST, LIGHT, MEMBERS, ON_JAX, STATUS, X, fetch, load, modules, read

import otxp
from otxp._storage import format1

HERE = Path(__file__).parent
EXPECTED = {
    (folder.name, name): values
    for folder in sorted(HERE.glob("format*"))
    for name, values in json.loads((folder / "expected.json").read_text()).items()
}
OLD_NUMPY = [name for folder, name in EXPECTED if folder == "format1" and name.startswith("numpy")]


def assert_reads_as(thing, expected):
    found = read(thing)
    assert found.keys() == expected.keys()
    # What is solved anew agrees to the solver's tolerance, and what is only read, to rounding.
    solves = not isinstance(thing, otxp.Solution | otxp.Certificate | otxp.Divergence)
    for member, x in found.items():
        x = fetch(x)
        single = x.dtype == np.float32 or getattr(thing, "error", x).dtype == np.float32
        tol = 2e-3 if solves else 2e-5 if single else 1e-11
        scale = np.abs(np.nan_to_num(np.float64(expected[member]), posinf=0)).max()
        if member in ("apply", "apply_transpose", "project"):  # Their terms may cancel.
            scale = max(scale, np.max(expected["marginal_a"]))
        assert x.shape == np.shape(expected[member]), member
        np.testing.assert_allclose(x, expected[member], 0, tol * scale, err_msg=member)


@pytest.mark.parametrize(("folder", "name"), EXPECTED)
def test_a_pinned_file_gives_what_its_writer_read(folder, name):
    library = pytest.importorskip(name.partition("-")[0]).__name__
    thing = load(HERE / folder / f"{name}.gz")
    assert_reads_as(thing, EXPECTED[folder, name])
    if isinstance(thing, otxp.Solution):
        assert type(thing.f).__module__.startswith(library)
        assert repr(thing).startswith("Solution(shape=")


@pytest.mark.parametrize("folder", ["format1", "format2"])
def test_a_pinned_solution_can_be_certified_and_started_from(folder):
    solution = load(HERE / folder / "numpy-batched.gz")
    costs = np.stack([COST, COST**2])
    bounds, exact = otxp.certify(solution), otxp.emd(costs, method="lp").value
    assert np.all((bounds.lower <= exact) & (exact <= bounds.upper))
    assert otxp.sinkhorn(costs, eps=[0.1, 0.3], init=solution).n_iter.max() <= 3
    with pytest.raises(ValueError, match="unbalanced"):
        otxp.certify(load(HERE / folder / "numpy-rho.gz"))


class WithoutTheInside(pickle.Unpickler):
    """Reads as if every private class and function had gone."""

    def find_class(self, module, name):
        if not module.startswith("otxp._") or name in otxp.__all__:
            return super().find_class(module, name)
        assert name in format1.OLD_NAMES[module.removeprefix("otxp.")].split()
        return format1.stand_in(name)


@pytest.mark.parametrize("name", OLD_NUMPY)
def test_format_1_needs_no_live_private_class(name):
    with gzip.open(HERE / "format1" / f"{name}.gz") as file:
        assert_reads_as(WithoutTheInside(file).load(), EXPECTED["format1", name])


def test_a_new_process_opens_format_1_with_plain_pickle():
    """It has not imported otxp, which pickle does on the way to the first old name."""
    program = f"""
import gzip, pickle
assert pickle.load(gzip.open({str(HERE / "format1" / "numpy-rho.gz")!r})).plan.shape == (4, 3)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_old_modules_are_made_only_when_pickle_asks():
    program = """
import importlib.util, pickle, sys
import otxp
from otxp._storage.format1 import OLD_NAMES
ours = {name: module for name, module in sys.modules.items() if name.startswith("otxp")}
assert not [name for name, module in ours.items() if not getattr(module, "__file__", None)]
for path, names in OLD_NAMES.items():
    for name in names.split():
        found = pickle.loads(f"cotxp.{path}\\n{name}\\n.".encode())
        assert found is vars(otxp).get(name, found), (path, name)
assert importlib.util.find_spec("otxp._never_existed") is None
"""
    subprocess.run([sys.executable, "-c", program], check=True)


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("otxp"):
            assert name in {"otxp": otxp, "otxp.nn": sys.modules.get("otxp.nn")}[module].__all__
        return super().find_class(module, name)


def through_a_pickle(thing):
    return PublicOnly(io.BytesIO(pickle.dumps(thing))).load()


def test_a_round_trip_changes_no_bit(xp):
    if xp.library == "strict" or (xp.library == "jax" and not xp.single):
        pytest.skip("array-api-strict has no pickles, and JAX compiles for seconds")
    for name in ON_JAX if xp.library == "jax" else CASES:
        expected = read(thing := CASES[name](xp))
        for member, x in read(through_a_pickle(thing)).items():
            np.testing.assert_array_equal(xp.numpy(x), xp.numpy(expected[member]), (name, member))


def test_the_seven_vectors_of_format_2_are_stored_repaired():
    solution = otxp.sinkhorn(COST, b=LIGHT, eps=0.01)
    state = solution.__getstate__()
    del state["entropic"]["unrepaired"]
    (loaded := object.__new__(otxp.Solution)).__setstate__(state)
    np.testing.assert_allclose(loaded.g, solution.g, atol=1e-12)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("name", ["rho-flipped", "user-metric", "certificate", "Grid"])
def test_copies(duplicate, name):
    thing = CASES[name](np.array)
    np.testing.assert_equal(read(duplicate(thing)), read(thing))


def test_a_copy_keeps_the_graph(on_torch):
    solution = otxp.sinkhorn(cost := on_torch(COST).requires_grad_(), eps=0.1)
    copy.copy(solution).value.backward()
    on_torch.close(cost.grad, on_torch.numpy(solution.plan))


def test_a_loaded_solution_is_a_pytree_like_a_new_one(on_jax):
    import jax

    solution = CASES["entropic"](on_jax)
    assert jax.tree.structure(through_a_pickle(solution)) == jax.tree.structure(solution)
    on_host = through_a_pickle(jax.device_get(solution))
    for member in MEMBERS + STATUS:
        np.testing.assert_allclose(getattr(on_host, member), getattr(solution, member), atol=1e-12)


def test_a_grid_whose_axes_differ_within_the_batch():
    jax = pytest.importorskip("jax")
    parts = [otxp.sinkhorn(otxp.Grid(axis, [0, 1]), eps=1.0) for axis in X[:2, :3]]
    stacked = through_a_pickle(jax.tree.map(lambda *x: np.stack(x), *parts))
    np.testing.assert_allclose(stacked.plan, [part.plan for part in parts], rtol=1e-9)


def test_torch_loads_with_only_the_public_classes_allowed():
    torch = pytest.importorskip("torch")
    things = [CASES[name](torch.tensor) for name in ("rho", "exact", "certificate", "PointCloud")]
    torch.save(things, file := io.BytesIO())
    with torch.serialization.safe_globals([otxp.Solution, otxp.Certificate, otxp.PointCloud]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(loaded[0].plan, things[0].plan)


@pytest.mark.parametrize("duplicate", [through_a_pickle, copy.deepcopy])
def test_modules_keep_their_options_and_parameters(duplicate):
    pytest.importorskip("torch")
    original = modules()
    twin = duplicate(original)
    assert repr(twin) == repr(original)
    assert [name for name, _ in twin.named_parameters()] == ["rank.eps"]
    assert_reads_as(twin, EXPECTED["format1", "torch-modules"])


def test_a_module_gives_an_option_newer_than_its_file_the_default():
    nn = pytest.importorskip("otxp.nn")
    state = nn.SoftRank(eps=0.1).__getstate__()
    del state["module"]["squash"]
    (module := object.__new__(nn.SoftRank)).__setstate__(state)
    assert (module.squash, module.eps) == ("sigmoid", 0.1)


@pytest.mark.parametrize("name", ["entropic", "certificate", "PointCloud", "Grid", "module"])
def test_a_later_format_is_refused(name):
    thing = CASES[name](np.array) if name in CASES else pytest.importorskip("otxp.nn").SoftSort()
    data = pickle.dumps(thing, protocol=0)
    start = data.index(b"Vformat\n")
    later = data[:start] + data[start:].replace(b"\nI2\n", b"\nI3\n", 1)
    with pytest.raises(ValueError, match=rf"{type(thing).__name__} .* format 3.*Upgrade otxp"):
        pickle.loads(later)


def test_a_later_state_dict_is_refused():
    module = pytest.importorskip("otxp.nn").SoftSort()
    state = module.state_dict()
    state._metadata[""]["version"] += 1
    with pytest.raises(ValueError, match="Upgrade otxp"):
        module.load_state_dict(state)


def test_torchs_legacy_container_is_refused(monkeypatch):
    torch, legacy = pytest.importorskip("torch"), {"_use_new_zipfile_serialization": False}
    cost, file = [[0.0, 1.0], [1.0, 0.0]], io.BytesIO()
    solution = otxp.sinkhorn(torch.tensor(cost), eps=1.0)
    with pytest.raises(ValueError, match="legacy container"):
        torch.save(solution, io.BytesIO(), **legacy)
    with monkeypatch.context() as patch:  # As an earlier version wrote it.
        patch.setattr("otxp._api.solution.refuse_legacy_container", lambda _: None)
        torch.save(solution, file, **legacy)
    with pytest.raises(ValueError, match="legacy container"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.save(otxp.emd(cost), file := io.BytesIO(), **legacy)  # NumPy's arrays are stored inline.
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded.plan.tolist() == [[0.5, 0], [0, 0.5]]
