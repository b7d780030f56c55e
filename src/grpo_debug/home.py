"""The user's own data folder."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def folder() -> Path:
    return Path(os.environ.get("GRPO_DEBUG_HOME") or platformdirs.user_data_dir("grpo-debug", appauthor=False))
