"""What asv discovers."""

import sys
from pathlib import Path

# asv imports this folder alone, and the cases live in the package around it.
sys.path.append(str(Path(__file__).resolve().parents[2]))
