"""When a library did the work, finds the user's setting that led there.

Names are used here only to point. What is wrong has been decided by then, from behaviour.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator

from grpo_debug.check.capture.sites import Site
from grpo_debug.check.model import Location

_REUSE = "num_iterations steps_per_generation generation_batch_size"
_BY_CHECK = {
    "temperature-mismatch": "temperature",
    "truncated-sampling": "top_k top_p min_p repetition_penalty generation_kwargs",
    "degenerate-group": "do_sample num_beams",
    "dropout-active": "disable_dropout lora_dropout",
    "stop-token-dropped": "pad_token pad_token_id eos_token_id",
    "tied-group-noise": "scale_rewards",
    "no-signal": "reward_funcs reward_weights",
    "update-within-batch": _REUSE,
    "old-logprob-recomputed": _REUSE,
    "sequence-ratio": "loss_type importance_sampling_level",
    "broken-clip": "epsilon epsilon_high delta",
    "uneven-normalization": "loss_type gradient_accumulation_steps",
    "kl-to-old": "sync_ref_model ref_model_sync_steps",
    "wrong-reference": "peft_config ref_model",
    "no-update": "learning_rate",
    "non-finite": "fp16",
}
_MOST = 2


def behind(check: str, sites: list[Site]) -> tuple[list[Location], str]:
    """The user's lines that set something that bears on the check; or, if there are none, a sentence for the fix."""
    names = _BY_CHECK.get(check, "").split()
    if not names or not sites or sites[0].library is None:
        return [], ""
    files = dict.fromkeys(place.file for site in sites for place in site.locations())
    found = [place for file in files for place in _settings(file, names)][:_MOST]
    listed = ", ".join(f"`{name}`" for name in names)
    return found, "" if found else f" A library does this for you: look first at its {listed}."


def _settings(file: str, names: list[str]) -> Iterator[Location]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.keyword(arg=name) | ast.Attribute(attr=name, ctx=ast.Store()) if name in names:
                yield _at(file, node, str(name))
            case ast.Dict(keys=keys):
                yield from (
                    _at(file, k, str(k.value)) for k in keys if isinstance(k, ast.Constant) and k.value in names
                )


def _at(file: str, node: ast.keyword | ast.expr, name: str) -> Location:
    end = node.end_col_offset if node.end_lineno == node.lineno else None
    return Location(file, node.lineno, f"your setting of `{name}`", node.col_offset, end)
