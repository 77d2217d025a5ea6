"""Both cells of each row in docs/migrating.md, evaluated as they are written, give one answer."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
from backends import Backend
from devices import fetch

import otxp

PAGE = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text(encoding="utf-8")
# For each section: the peer's package, its array library, its names, and how far it converges.
PEERS = {
    "POT": ("ot", "numpy", "import ot", 1e-5),
    "OTT-JAX": (
        "ott",
        "jax:cpu",
        "from ott.geometry.geometry import Geometry\n"
        "from ott.geometry.pointcloud import PointCloud\n"
        "from ott.solvers.linear import solve\n"
        "from ott.tools import soft_sort\n"
        "from ott.tools.sinkhorn_divergence import sinkhorn_divergence",
        2e-3,
    ),
    "GeomLoss": ("geomloss", "torch:cpu", "from geomloss import SamplesLoss; import otxp.nn", 2e-3),
    "SciPy": ("scipy", "numpy", "from scipy import optimize, stats", 1e-9),
    "lap": ("lap", "numpy", "import lap", 0),
    "torchsort": ("torchsort", "torch:cpu", "import torchsort", 1e-9),
}
ROWS = [
    (section.partition("\n")[0], *cells)
    for section in PAGE.split("\n## ")[1:]
    for cells in re.findall(r"^\| `(.+)` \| `(.+)` \|$", section, re.MULTILINE)
]


def test_every_row_is_found():
    assert {row[0] for row in ROWS} == set(PEERS)
    assert len(ROWS) == PAGE.partition("\n## ")[2].count("\n| `")


@pytest.mark.filterwarnings("ignore", "error::otxp.ConvergenceWarning")
@pytest.mark.parametrize(("peer", "theirs", "ours"), ROWS, ids=[row[1] for row in ROWS])
def test_row(peer, theirs, ours, monkeypatch):
    package, library, imports, tol = PEERS[peer]
    if not importlib.util.find_spec(package):
        pytest.skip(f"{peer} is not installed")
    inputs = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], inputs)
    with Backend(library, "float64").activated(monkeypatch) as xp:
        convert = np.copy if library == "numpy" else xp
        names = {k: convert(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
        names["cloud"] = otxp.PointCloud(names["x"], names["y"])
        exec(imports, names)
        expected = fetch(eval(theirs, names))
    # Compiling our side for JAX would double the time, and other tests compare the libraries.
    actual = fetch(eval(ours, inputs if package == "ott" else names))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tol * np.abs(expected).max())
