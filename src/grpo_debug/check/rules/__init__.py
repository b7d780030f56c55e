"""The checks. Each is a small function from a run's facts to a verdict, beside its explanation."""

from grpo_debug.check.rules import advantage, kl, old_policy, optimizer, ratio, sampling, scoring

_IN_ORDER = (sampling, scoring, advantage, old_policy, ratio, kl, optimizer)
RULES = {rule.id: rule for module in _IN_ORDER for rule in module.FAMILY.rules}
