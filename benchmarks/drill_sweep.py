"""Deals random drills. Each must run silently, be graded 0 fixed, count a part fixed, and be solved by its solution."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
os.environ.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", PYTHONPATH=sys.path[0])

import drills

from grpo_debug.drill import deal, effects


def flaws_of(seed, bare):
    key = deal.deal(seed, list(deal.LEVELS)[seed % 3])
    flaws = []
    if error := bare.submit(effects.histories, key.script, 1).exception():
        flaws.append(f"raised {error!r}")
    for left in (key.bugs, key.bugs[1:], []):  # the bugs are in random order
        grade, _ = drills.run(key, key.with_bugs(left), follow=not left)
        if grade.problems or grade.fixed != {bug.check: bug not in left for bug in key.bugs}:
            flaws.append(f"with {len(left)} left: {grade.fixed} {grade.problems}")
    if flaws:
        print(seed, key.template, key.regime, [bug.check for bug in key.bugs], *flaws, flush=True)
    return flaws


def main():
    seeds = range(*map(int, sys.argv[1:] or [200]))
    with ProcessPoolExecutor() as bare:
        bare.submit(int).result()  # forked now, before there are threads
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            failed = sum(map(bool, pool.map(lambda seed: flaws_of(seed, bare), seeds)))
    print(f"{len(seeds) - failed} of {len(seeds)} drills are sound")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
