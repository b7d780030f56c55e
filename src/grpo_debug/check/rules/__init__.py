"""The checks. Each is a small function from a run's facts to a verdict, beside its explanation."""

from grpo_debug.check.rules import advantage, kl, optimizer, ratio, sampling, scoring

RULES = {
    rule.id: rule for module in (sampling, scoring, advantage, ratio, kl, optimizer) for rule in module.FAMILY.rules
}
