import pytest
from harness import ROOT, assert_case, load_cases

from grpo_debug.check.rules import RULES

CASES = load_cases(ROOT / "tests" / "cases")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, tmp_path):
    assert_case(case, tmp_path)


def test_every_check_has_a_firing_case_and_a_near_miss():
    assert len(RULES) == 38
    assert {check for case in CASES for check in case.expect} == RULES.keys()
    assert {check for case in CASES for check in case.passes} == RULES.keys()
