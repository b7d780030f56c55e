"""How often the checker is right on the scripts in `cases`. An argument selects the cases whose name has it."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))
os.environ.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", PYTHONPATH=sys.path[0])

import harness  # noqa: E402

PLACES = 3  # the main location and the first two related ones


def flaws_of(case):
    with tempfile.TemporaryDirectory() as folder:
        return harness.grade(case, Path(folder), PLACES)


def main():
    cases = [case for case in harness.load_cases(HERE / "cases") if "".join(sys.argv[1:]) in case.name]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(zip(cases, pool.map(flaws_of, cases), strict=True))
    for case, flaws in results:
        if flaws:
            print(case.name, flaws)
    faulty = [flaws for case, flaws in results if case.expect]
    correct = [flaws for case, flaws in results if not case.expect]
    faults = sum(len(case.expect) for case in cases)
    lost = sum(len(flaws.get("missed", [])) + len(flaws.get("wrong line", [])) for flaws in faulty)
    print(f"faults named on the right line: {faults - lost} of {faults}")
    print(f"faulty scripts with a stray finding: {sum('stray' in flaws for flaws in faulty)} of {len(faulty)}")
    print(f"correct scripts passed: {correct.count({})} of {len(correct)}")


if __name__ == "__main__":
    main()
