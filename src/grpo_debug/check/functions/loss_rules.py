"""Judges a loss function, and names the variant that it computes."""

from __future__ import annotations

import numpy as np
import torch

from grpo_debug.check.analysis import penalties, response
from grpo_debug.check.analysis.penalties import FAR, NEAR
from grpo_debug.check.analysis.replay import UnknownError
from grpo_debug.check.analysis.response import Response
from grpo_debug.check.capture.tape import Array
from grpo_debug.check.functions.loss_probe import ADVANTAGES, LENGTHS, LossProbe
from grpo_debug.check.functions.subject import Examination, Subject, UnusableError
from grpo_debug.check.rules import ratio as ratio_rules

_RATIO_CHECKS = ("ratio-not-exp", "ratio-inverted", "sequence-ratio", "broken-clip")
_TINY, _OVERFLOW = 1e-7, 100.0  # exp(100) is beyond float32


def probe_of(subject: Subject) -> LossProbe:
    """A function that fails on our batch may run on a square one, where a wrong broadcast is silent."""
    try:
        return LossProbe(subject)
    except RuntimeError as error:
        try:
            square = LossProbe(subject, len(LENGTHS))
        except RuntimeError:
            raise error from None
        if square.is_aligned:
            raise
        return square


def examine(subject: Subject) -> Examination:
    return _Examiner(subject, probe_of(subject)).examine()


class _Examiner:
    def __init__(self, subject: Subject, probe: LossProbe) -> None:
        self._subject, self._fault, self._probe, self._found = subject, subject.fault, probe, Examination()
        self._verdicts, self._recognised = self._found.verdicts, self._found.recognised
        self._real = probe.mask.ravel()

    def examine(self) -> Examination:
        probe, plain = self._probe, self._probe.read(ADVANTAGES)
        if not np.isfinite([plain.loss, *plain.weights]).all():
            detail = "Every input was finite, and every ratio was 1."
            self._verdicts["non-finite"] = self._fault(
                "an ordinary batch gives NaN or inf", detail, {"pass": "forward"}
            )
        elif not probe.unit.any():
            self._verdicts["no-update"] = self._fault(
                "no gradient flows from the advantages to the log-probs",
                "With advantages of both signs, and at several ratios, every token's gradient was 0.",
                {"gradient": 0.0},
                fix="Keep the new log-probs attached, and the old ones detached.",
            )
        elif not (probe.slots >= 0).any():
            raise UnusableError("it trains only where our mask is 0. If yours marks the padding, pass `1 - b.mask`.")
        elif not probe.is_aligned:
            square = " It runs only when there are as many tokens as sequences." * (probe.width == len(LENGTHS))
            self._verdicts["advantage-misaligned"] = self._fault(
                "tokens get the advantages of other sequences",
                f"Some tokens move the way of their own advantage, and some against it.{square} Our advantages are "
                "[B]: if your trainer passes [B, 1], let the adapter do so too.",
                {"advantages": ADVANTAGES.tolist()},
            )
        else:
            self._verdicts.update({"advantage-misaligned": None, "no-update": None})
            self._ratio()
            self._sign()
            self._mask(self._kl())
            self._averaging()
            self._overflow()
            self._found.recognised = {"variant": _variant(self._recognised), **self._recognised}
        return self._found

    def _gain(self, log_ratio: Array | float) -> float:
        """The part of the loss that the advantages cause."""
        return self._probe.read(ADVANTAGES, log_ratio).loss - float(
            np.nan_to_num(self._probe.read(0.0, log_ratio).loss)
        )

    def _ratio(self) -> None:
        probe, verdicts = self._probe, self._verdicts
        if all(
            abs(self._gain(probe.footing + step) - self._gain(probe.footing)) < _TINY for step in (1e-4, -1e-4, 0.1)
        ):
            verdicts.update(dict.fromkeys(_RATIO_CHECKS, "the loss does not use the old log-probs"))
            self._recognised.update(ratio="none", clip="none")
            return
        try:
            curve = response.measure(probe)
        except UnknownError as error:
            return verdicts.update(dict.fromkeys(_RATIO_CHECKS, str(error)))
        verdicts.update(dict.fromkeys(_RATIO_CHECKS))
        # ∂(logp / old) / ∂logp is 1 / old, so its slope by the old log-prob is that too.
        is_quotient = abs(curve.slope - float(np.median(1 / probe.logp))) < 0.1
        if is_quotient or abs(curve.slope) < 0.05:
            form = "quotient" if is_quotient else "difference"
            verdicts["ratio-not-exp"] = self._fault(
                f"the ratio is a {form} of log-probs, with no `exp`",
                "A token's gradient does not grow with its probability over the old one.",
                {"form": form, "slope": curve.slope},
            )
            self._recognised["ratio"] = f"a {form} of log-probs"
            return
        if curve.slope < 0:
            detail = "With a token made likelier than it was, its ratio fell."
            verdicts["ratio-inverted"] = self._fault("the ratio is old over new", detail, {"slope": curve.slope})
        if ratio_rules.sums_over_tokens(curve):
            verdicts["sequence-ratio"] = self._fault(
                "the ratio is a product over the whole sequence",
                f"Raising every log-prob by 0.01 raises a sequence's log-ratio by up to {0.01 * curve.steepest:.2f}.",
                {"tokens_summed": round(curve.steepest)},
            )
        if ratio_rules.clip_problems(curve):
            verdicts["broken-clip"] = ratio_rules.clip_fault(curve, [(self._subject.site, "in this function")])
        elif not curve.cuts and not curve.bends:
            verdicts["broken-clip"] = "the loss has no clip"
        self._recognised.update(ratio=self._level(curve), clip=curve.clip_in_words())

    def _level(self, curve: Response) -> str:
        if ratio_rules.sums_over_tokens(curve):
            return "per sequence, summed"
        probe, nudge = self._probe, 1e-4 * (np.arange(self._probe.token_count) == 0)
        before, after = (probe.surrogate(ADVANTAGES, probe.footing + step)[1] for step in (0.0, nudge))
        return "per sequence, averaged" if abs(after - before) > 5e-6 * abs(before) else "per token"

    def _sign(self) -> None:
        typical = float(np.median(self._probe.unit[self._probe.slots >= 0]))
        if typical < 0:
            self._verdicts["objective-sign"] = self._fault(
                "minimising it makes better-rewarded samples less likely",
                "A step down its gradient lowers the log-probs of a sequence with a positive advantage. If your "
                "trainer maximises it, negate it in the adapter.",
                {"weight_per_unit_advantage": typical},
                symptom_of=("ratio-not-exp",) * ("quotient" in self._recognised.get("ratio", "")),
            )
        self._verdicts.setdefault("objective-sign", None)

    def _kl(self) -> Array:
        """Returns the tokens that the KL term reaches."""
        probe, verdicts, trained = self._probe, self._verdicts, self._probe.slots >= 0
        if self._weighs_by_reference():
            verdicts["wrong-old-policy"] = self._fault(
                "the ratio's denominator is the reference",
                "A token's advantage is weighted by its probability over the reference's, not over the old policy's.",
                {"denominator": "reference"},
            )
            verdicts.update(dict.fromkeys(("kl-no-effect", "kl-sign"), "the reference is in the ratio"))
            self._recognised.update(ratio="against the reference", clip="unknown", kl="unknown")
            return np.zeros(probe.token_count, dtype=bool)
        idle, ahead, behind = (probe.read(ADVANTAGES, probe.footing, gap) for gap in (1e-12, FAR, -FAR))

        def pull(weights: Array) -> float:
            return float(np.median((idle.weights - weights)[trained] / np.abs(probe.unit[trained])))

        reached = np.abs(ahead.weights - behind.weights) > _TINY
        verdicts.update({"kl-no-effect": None, "kl-sign": None})
        if reached.any():
            near, opposite = (pull(probe.read(ADVANTAGES, probe.footing, gap).weights) for gap in (NEAR, -NEAR))
            slope = (near - opposite) / (2 * NEAR)
            name = penalties.estimator_of(pull(ahead.weights), slope)
            self._recognised["kl"] = f"{name}, coefficient {abs(slope):.2g}" if name else "an estimator of its own"
            if pull(ahead.weights) < pull(behind.weights):
                verdicts["kl-sign"] = self._fault(
                    "the KL term pushes the policy away from the reference",
                    "With the policy a little off the reference, a step down the gradient widens the gap.",
                    {"coefficient": slope},
                    symptom_of=("objective-sign",),
                )
        elif abs(ahead.loss - idle.loss) > _TINY:
            is_k1 = np.abs(np.nan_to_num(probe.read(0.0).weights)).max() > _TINY
            self._recognised["kl"] = "k1" if is_k1 else "detached"
            verdicts["kl-no-effect"] = self._fault(
                "the KL term is a plain log-ratio, whose gradient is 0 on average"
                if is_k1
                else "the KL term has no gradient",
                "With the reference moved away, the loss changed and its gradient did not.",
                {"estimator": self._recognised["kl"]},
            )
        else:
            self._recognised["kl"] = "none"
            verdicts.update(dict.fromkeys(("kl-no-effect", "kl-sign"), "the loss does not use the reference"))
        self._kl_to_old(uses_reference=self._recognised["kl"] != "none")
        return np.asarray(reached)

    def _weighs_by_reference(self) -> bool:
        """A KL term pulls alike whatever the advantage, so it cancels between an advantage and its opposite."""
        probe = self._probe
        near, level = (
            probe.read(ADVANTAGES, probe.footing, gap).weights - probe.read(-ADVANTAGES, probe.footing, gap).weights
            for gap in (1e-4, 1e-12)
        )
        return bool(np.abs(near - level).sum() > 5e-5 * np.abs(level).sum())

    def _kl_to_old(self, uses_reference: bool) -> None:
        ahead, behind = (np.nan_to_num(self._probe.read(0.0, gap).weights) for gap in (FAR, -FAR))
        if not uses_reference and np.abs(ahead - behind).max() > _TINY:
            self._recognised["kl"] = "to the old policy"
            self._verdicts["kl-to-old"] = self._fault(
                "the penalty is against the old policy",
                "With no advantage, the gradient follows the old log-probs, and the reference changes nothing.",
                {"reference": "old log-probs"},
            )

    def _mask(self, penalised: Array) -> None:
        probe, verdicts = self._probe, self._verdicts
        if probe.why_unmasked:
            return verdicts.update(dict.fromkeys(("unsampled-token-trained", "stop-token-dropped"), probe.why_unmasked))
        verdicts.update({"unsampled-token-trained": None, "stop-token-dropped": None})
        by_advantage, by_kl = (int((reached & ~self._real).sum()) for reached in (probe.unit != 0, penalised))
        if by_advantage or by_kl:
            verdicts["unsampled-token-trained"] = self._fault(
                "padding receives gradient" + ("" if by_advantage else " from the KL term"),
                f"{by_advantage or by_kl} of the {int((~self._real).sum())} positions with a mask of 0 got a gradient.",
                {"after": by_advantage, "penalised_tokens": by_kl},
            )
        last = np.arange(len(LENGTHS)) * probe.width + probe.mask.sum(1) - 1
        if np.mean(probe.unit[last] == 0) > 0.5:
            detail = "Its mask is 1, and the tokens before it have a gradient."
            verdicts["stop-token-dropped"] = self._fault("a sequence's last token gets no gradient", detail, {})

    def _averaging(self) -> None:
        probe, trained = self._probe, self._probe.slots >= 0
        by_token = np.abs(probe.unit[trained])
        by_sequence = by_token * probe.mask.sum(1)[probe.rows[trained]]
        shorter = probe.mask & ~((np.arange(len(LENGTHS)) == 3)[:, None] & (np.arange(probe.width) > 1))
        whole, cut = (probe.read(ADVANTAGES, probe.footing, mask=mask).weights[0] for mask in (None, shorter))
        if probe.is_per_token:
            form = "left to the caller"
        elif not probe.takes_mask:
            form = "with no mask"
        elif np.ptp(by_token) < 0.01 * by_token.max():
            form = "over tokens" if abs(whole - cut) > 0.01 * abs(whole) else "over tokens, by a fixed divisor"
        elif np.ptp(by_sequence) < 0.01 * by_sequence.max():
            form = "within each sequence, then over sequences"
        else:
            form = "with weights of its own"
        self._recognised["averaging"] = form

    def _overflow(self) -> None:
        probe, padding = self._probe, _OVERFLOW * ~self._real
        if probe.why_unmasked:
            self._verdicts["non-finite"] = probe.why_unmasked
            return
        self._verdicts["non-finite"] = None
        for name, gaps in (("old", (padding, 1e-12)), ("reference's", (0.0, -padding))):
            found = probe.read(ADVANTAGES, gaps[0], gaps[1], dtype=torch.float32)
            if not np.isfinite([found.loss, *found.weights]).all():
                reached = "the gradient, under a finite loss" if np.isfinite(found.loss) else "the loss"
                self._verdicts["non-finite"] = self._fault(
                    f"an overflow on padding would reach {reached}",
                    f"With the {name} log-probs {_OVERFLOW:g} away from the new ones on padding alone, the result was "
                    "NaN. It takes a gap of 89 in float32, and of 12 in float16.",
                    {"gap": _OVERFLOW, "pass": "backward" if np.isfinite(found.loss) else "forward"},
                    level="note",  # the textbook loss has it, and it may never happen
                    fix="Set the difference of log-probs to 0 on padding, or clamp it, before the `exp`.",
                )
                break
        emptied = probe.read(ADVANTAGES, mask=probe.mask & (np.arange(len(LENGTHS)) > 0)[:, None])
        if not np.isfinite([emptied.loss, *emptied.weights]).all():
            self._found.remarks.append(
                "A sequence with no unmasked token gives NaN. Mind that if you mask whole completions."
            )


def _variant(seen: dict[str, str]) -> str:
    """The nearest named loss. The advantage is not this function's, so Dr. GRPO and DAPO are named for their loss."""
    ratio, clip, averaging = seen.get("ratio", ""), seen.get("clip", ""), seen["averaging"]
    if ratio == "none":
        return "REINFORCE, or GRPO with one update a rollout"
    if ratio == "per sequence, averaged" and " to " in clip:
        return "GSPO, or a relative such as GMPO"
    if ratio == "per token" and ("capped" in clip or clip == "soft"):
        return "SAPO, or another soft clip" if clip == "soft" else "CISPO"
    if ratio != "per token" or " to " not in clip:
        return "none that has a name"
    names = {
        "over tokens": "GRPO with DAPO's average",
        "over tokens, by a fixed divisor": "GRPO with Dr. GRPO's average",
    }
    return names.get(averaging, "GRPO")
