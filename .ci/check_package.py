"""Install otxp into an empty environment outside the checkout, and use it as a new user would.

Usage: python .ci/check_package.py SOURCE, with a wheel, an sdist or any URL that pip takes.
"""

import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"
NEEDS_EXTRA = {
    "torch": "import otxp.nn",
    "plot": "import otxp.plot",
    "progress": "import otxp; otxp.sinkhorn([[0.0]], progress=True)",
}
IS_TYPED = "from importlib.resources import files; assert (files('otxp') / 'py.typed').is_file()"
NEEDS_NO_POT = "import otxp.pot as ot; assert ot.sinkhorn2([], [], [[0.0]], 1.0) == 0"


def check(source, folder):
    example = re.search(
        r"^```python\n(.*?)^```", README.read_text("utf-8"), re.MULTILINE | re.DOTALL
    )
    if not example:
        sys.exit("README.md has no Python example.")
    venv.create(folder / "venv")
    python = folder / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", source], check=True)

    def run(code, **options):
        # -I keeps PYTHONPATH, and with it any checkout, out of the search path.
        return subprocess.run([python, "-I", "-W", "error", "-c", code], cwd=folder, **options)

    run(example[1], check=True)
    run(IS_TYPED, check=True)
    run(NEEDS_NO_POT, check=True)
    for extra, code in NEEDS_EXTRA.items():
        errors = run(code, capture_output=True, text=True).stderr
        if not re.search(rf"^ImportError: .*'{extra}' extra", errors, re.MULTILINE):
            sys.exit(f"`{code}` should name the missing '{extra}' extra, but gave:\n{errors}")
    print(f"{source} runs the README's first example, and names its missing extras.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        check(sys.argv[1], Path(name))
