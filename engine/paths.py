"""Paths as users type them."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """With ~ replaced as a shell does. Unlike `Path.expanduser`, this leaves ~typo as it is and does not raise."""
    return Path(os.path.expanduser(path))
