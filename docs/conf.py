"""Sphinx settings. The source folder is the repository, so links work as they do in a checkout."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
from sphinx_gallery.sorting import ExplicitOrder

project = "otxp"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_gallery.gen_gallery",
]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build", "dist"]

html_theme = "furo"
html_title = "otxp"
html_show_copyright = False
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

default_role = "py:obj"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_google_docstring = False
napoleon_use_rtype = False

LESSONS = [
    "earth_movers_distance.py",
    "disjoint_supports.py",
    "entropic_to_exact.py",
    "colour_transfer.py",
    "image_barycenters.py",
    "fit_point_cloud.py",
    "sorting_by_transport.py",
    "*",
]
sphinx_gallery_conf = {
    "examples_dirs": "examples",
    "gallery_dirs": "docs/gallery",
    "filename_pattern": ".",
    "ignore_pattern": r"demo\.py",
    "within_subsection_order": ExplicitOrder(LESSONS),
    "abort_on_example_error": True,
    "run_stale_examples": True,  # The library may have changed under an unchanged script.
    "capture_repr": (),
    "remove_config_comments": True,
    "download_all_examples": False,
    "write_computation_times": False,
    "min_reported_time": float("inf"),
}
# The setting above holds an object, which Sphinx cannot keep between builds.
suppress_warnings = ["config.cache"]


BLOCK = re.compile(r"^```python\n(.*?)^```$(?:\s*!\[[^]]*]\((.*?)\))?", re.MULTILINE | re.DOTALL)


def run_examples(app, page, source):
    """Run a page's code. If a block is followed by a picture that is missing, draw it."""
    if page.startswith("docs/gallery"):
        return
    namespace = {}
    for code, picture in BLOCK.findall(source[0]):
        exec(code, namespace)
        if picture and plt.get_fignums() and not (path := Path(app.confdir, picture)).exists():
            plt.savefig(path, bbox_inches="tight", dpi=90)
        plt.close("all")


def escape_markup(app, what, name, obj, options, lines):
    """Docstrings write |x| for a norm and (k, *grid) for a shape. Neither is markup."""
    opening = re.compile(r"(?<!\S)\|(?=\S)|(?<=, )\*(?=\w+\))")
    lines[:] = [x if ">>>" in x else opening.sub(r"\\\g<0>", x) for x in lines]


def setup(app):
    plt.switch_backend("agg")
    app.connect("source-read", run_examples)
    app.connect("autodoc-process-docstring", escape_markup)
