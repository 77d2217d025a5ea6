"""Python imports this as it starts. With this folder on PYTHONPATH, every process has the mock."""

import sys
import traceback

try:
    import mock_gpus

    mock_gpus.install()
except Exception:  # Python would only print the error, and then run on half a mock.
    sys.exit(traceback.format_exc())
