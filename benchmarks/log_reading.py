"""How long `logs` takes on a million rows of each format, beside the standard library only parsing them."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS = 1_000_000
NAMES = "loss reward reward_std kl entropy grad_norm completions/mean_length ratio rewards/format/mean epoch".split()


def rows():
    for step in range(ROWS):
        yield {"step": step, **{name: round(1 + (step * (7 + n) % 101) / 2020, 5) for n, name in enumerate(NAMES)}}


FORMATS = {
    "CSV": (
        lambda row: ",".join(map(str, row.values())),
        lambda file: sum(1 for row in csv.reader(file) if list(map(float, row))),
    ),
    "JSON Lines": (json.dumps, lambda file: sum(1 for line in file if json.loads(line))),
    "TRL's console": (str, None),
    "verl's console": (lambda row: " - ".join(f"{name}:{value}" for name, value in row.items()), None),
}


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        for name, (write, parse) in FORMATS.items():
            with path.open("w") as file:
                print(",".join(["step", *NAMES]) if name == "CSV" else "", file=file)
                file.writelines(write(row) + "\n" for row in rows())
            started = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-m", "grpo_debug", "logs", path, "--format", "json"], stdout=subprocess.PIPE
            )
            assert json.load(process.stdout)["steps"] == ROWS
            peak, ours = os.wait4(process.pid, 0)[2].ru_maxrss, time.perf_counter() - started
            ratio = ""
            if parse:
                with path.open() as file:
                    file.readline()
                    started = time.perf_counter()
                    parse(file)
                ratio = f", {ours / (time.perf_counter() - started):.1f} times parsing alone"
            print(f"{name}: {ours:.1f} s{ratio}, {peak >> 10} MiB", flush=True)


if __name__ == "__main__":
    main()
