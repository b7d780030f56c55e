import pytest
from harness import ROOT, grade, load_cases

from grpo_debug.check import catalogue
from grpo_debug.check.rules import RULES

CASES = load_cases(ROOT / "tests" / "cases")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, tmp_path):
    assert grade(case, tmp_path) == {}


def test_every_check_has_a_firing_case_and_a_near_miss():
    assert len(RULES) == 38
    assert {check for case in CASES for check in case.expect} == RULES.keys()
    assert {check for case in CASES for check in case.passes} == RULES.keys()


def test_the_page_of_checks_is_current():
    assert (ROOT / "docs" / "checks.md").read_text() == catalogue.page(), "run `make docs`"
