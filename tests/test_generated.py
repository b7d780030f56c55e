"""A seeded sample of the variants that `make accuracy` scores: a mutant and a rewrite for each style."""

import pytest
from generated import labelled_mutants, proven_rewrites
from generated.judging import outcome_of_mutant, outcome_of_rewrite
from harness import ROOT, sampled

SCRIPTS = sorted(ROOT.glob("benchmarks/cases/*/trainer.py"))
# Each run of the others would spend seconds on importing transformers.
PLAIN = {path.parent.name: [path] for path in SCRIPTS if "transformers" not in path.read_text()}


@pytest.mark.parametrize("script", sampled(PLAIN, every=6))
def test_a_mutant_is_not_cleared_and_a_rewrite_is_not_blamed(script):
    source = script.read_text()
    (mutant,), (rewrite,) = labelled_mutants(source, limit=1), proven_rewrites(source, limit=1)
    assert outcome_of_mutant(mutant.source, source) != "all clear", mutant.name
    assert outcome_of_rewrite(rewrite.source) in ("verified", "unverified"), rewrite.name
