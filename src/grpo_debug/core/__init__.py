"""The maths of GRPO and its relatives, as pure functions of tensors.

Shapes: P prompts, G samples of each, B sequences, T tokens. A mask is True on the tokens that the policy drew.
"""

from grpo_debug.core.advantages import gae, group_advantages
from grpo_debug.core.algorithm import CISPO, DAPO, DR_GRPO, GRPO, GSPO, PPO, PRESETS, RLOO, Algorithm
from grpo_debug.core.loss import Loss, Totals, policy_loss, value_loss

__all__ = [
    "CISPO",
    "DAPO",
    "DR_GRPO",
    "GRPO",
    "GSPO",
    "PPO",
    "PRESETS",
    "RLOO",
    "Algorithm",
    "Loss",
    "Totals",
    "gae",
    "group_advantages",
    "policy_loss",
    "value_loss",
]
