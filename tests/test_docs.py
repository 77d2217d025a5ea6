"""The code in the README and the docs: ```python blocks run, and ```py blocks compile."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

import otxp

plt = pytest.importorskip("matplotlib.pyplot")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^ *```(python|py) *\n(.*?)^ *``` *$", re.MULTILINE | re.DOTALL)


@pytest.fixture
def script(tmp_path, monkeypatch):
    """The namespace of a new script in an empty folder. Its settings do not reach other tests."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", types.ModuleType("page"))
    monkeypatch.setattr(plt, "show", lambda: None)
    plt.switch_backend("agg")
    x64 = "jax" in sys.modules and sys.modules["jax"].config.jax_enable_x64
    yield vars(sys.modules["page"])
    plt.close("all")
    if "jax" in sys.modules:
        sys.modules["jax"].config.update("jax_enable_x64", x64)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, script):
    text = page.read_text(encoding="utf-8")
    for block in FENCE.finditer(text):
        # Blank lines in front make a traceback point to the line of the page.
        source = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        code = compile(source, str(page), "exec")
        if block[1] == "python":
            exec(code, script)


def test_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = re.findall(r"auto(?:function|class|exception):: otxp\.(\w+)", text)
    assert sorted(listed) == sorted(otxp.__all__)
