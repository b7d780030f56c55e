"""What checking the example costs beyond running its first three rollouts bare."""

import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"
REPEATS, ALLOWED = 9, 1.0

# The bare run exits as abruptly as the checked one, so that it is not charged for Python's shutdown.
BARE = "import os, grpo; grpo.ROLLOUTS = 3; grpo.main(); os._exit(0)"
COMMANDS = {
    "bare": [sys.executable, "-B", "-c", BARE],
    "checked": [sys.executable, "-m", "grpo_debug", "check", "grpo.py"],
}


def seconds(command):
    start = time.perf_counter()
    subprocess.run(command, cwd=EXAMPLES, check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    times = {name: [] for name in COMMANDS}
    for _ in range(1 + REPEATS):  # in turns, so that a busy spell hits both; the first turn warms the caches
        for name, command in COMMANDS.items():
            times[name].append(seconds(command))
    bare, checked = (statistics.median(found[1:]) for found in times.values())
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, median of {REPEATS}")
    print(f"bare {bare:.2f} s, checked {checked:.2f} s: {checked - bare:+.2f} s, {checked / bare:.2f} times")
    return checked - bare > ALLOWED


if __name__ == "__main__":
    sys.exit(main())
