"""Running the code in the manual."""

import re
import sys
import types
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_code(page):
    """Run a page's Python blocks in order, as one module."""
    name = "manual_" + Path(page).stem.replace("-", "_")
    module = sys.modules[name] = types.ModuleType(name)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), vars(module))
    return module
