"""What checking costs TRL on SmolLM2-135M-Instruct, in time for each step and in peak memory, at two sizes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RUN = [str(Path(__file__).with_name("trl_run.py")), "HuggingFaceTB/SmolLM2-135M-Instruct"]
STEPS, TIME_ALLOWED, MEMORY_ALLOWED = 4, 1.10, 1.15
PAIRS = 3  # of runs, bare then checked: one pair varies by as much as checking costs
# The stop token is ruled out, so that the second has just ten times the first's drawn tokens.
SIZES = {"8 x 8 tokens": 8, "8 x 80 tokens": 80}


def measure(length, checked):
    """Seconds a step after the first, and the peak resident GB. The script ends by itself, so every step is watched."""
    settings = [f"max_steps={STEPS}", "beta=0.04", f"max_completion_length={length}"]
    settings.append(f"generation_kwargs={{'min_new_tokens':{length}}}")
    check = ["-m", "grpo_debug", "check", "--rollouts", str(STEPS), "--timeout", "3000", RUN[0], "--", RUN[1]]
    with tempfile.NamedTemporaryFile("r") as meter:
        variables = {**os.environ, "METER": meter.name, "OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, *(check if checked else RUN), *settings], env=variables, capture_output=True)
        times, peaks = zip(*map(json.loads, meter), strict=True)
    assert len(times) == STEPS, "the run failed"
    return (times[-1] - times[0]) / (STEPS - 1), peaks[-1] / 1e6


def main():
    missed = False
    for name, length in SIZES.items():
        ratios = []
        for _ in range(PAIRS):
            (bare_time, bare_peak), (time, peak) = (measure(length, checked) for checked in (False, True))
            ratios.append((time / bare_time, peak / bare_peak))
            print(
                f"{name}: {bare_time:.2f} s a step bare, {time:.2f} checked; "
                f"{bare_peak:.2f} GB bare, {peak:.2f} checked",
                flush=True,
            )
        time_ratio, memory_ratio = map(statistics.median, zip(*ratios, strict=True))
        print(f"{name}, median: {time_ratio:.3f} times the time, {memory_ratio:.3f} times the memory", flush=True)
        missed |= time_ratio > TIME_ALLOWED or memory_ratio > MEMORY_ALLOWED
    return missed


if __name__ == "__main__":
    sys.exit(main())
