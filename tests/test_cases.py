import pytest
from harness import ROOT, grade, load_cases

from grpo_debug.check import catalogue
from grpo_debug.check.rules import RULES

CASES = load_cases(ROOT / "tests" / "cases")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, tmp_path):
    assert grade(case, tmp_path) == {}


def episodes_in_lists():
    names = "clean hint-tokens-get-advantage baseline-unused k1-in-advantages constant-groups-removed"
    cases = {case.name: case for case in load_cases(ROOT / "benchmarks" / "cases")}
    return [cases[f"datums/{name}"] for name in (*names.split(), "input-shifted-with-targets")]


@pytest.mark.parametrize("case", episodes_in_lists(), ids=lambda case: case.name)
def test_two_turns_that_pass_through_python_lists(case, tmp_path):
    assert grade(case, tmp_path, 3) == {}


def test_every_check_has_a_firing_case_and_a_near_miss():
    assert len(RULES) == 38
    assert {check for case in CASES for check in case.expect} == RULES.keys()
    assert {check for case in CASES for check in case.passes} == RULES.keys()


def test_the_page_of_checks_is_current():
    assert (ROOT / "docs" / "checks.md").read_text() == catalogue.page(), "run `make docs`"
