"""A seeded sample of the variants that `make accuracy` scores: one mutant and one rewrite of each style."""

import pytest
from generated import labelled_mutants, proven_rewrites
from generated.judging import outcome_of_mutant, outcome_of_rewrite
from harness import ROOT


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("benchmarks/cases/*/trainer.py")), ids=lambda path: path.parent.name
)
def test_a_mutant_is_not_cleared_and_a_rewrite_is_not_blamed(script):
    source = script.read_text()
    (mutant,), (rewrite,) = labelled_mutants(source, limit=1), proven_rewrites(source, limit=1)
    assert outcome_of_mutant(mutant.source, source) != "all clear", mutant.name
    assert outcome_of_rewrite(rewrite.source) in ("verified", "unverified"), rewrite.name
