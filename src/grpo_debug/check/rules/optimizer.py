"""Does each gradient reach the weights, once, and finite?"""

from __future__ import annotations

import itertools

from grpo_debug.check.facts import basics
from grpo_debug.check.facts.run import Run, Update
from grpo_debug.check.recording.schema import Blowup, Step, Where, at, require, same_weights
from grpo_debug.check.rules import settings
from grpo_debug.check.rules.base import Failed, Family, Passed, first, require_rollout
from grpo_debug.outcomes import counted

FAMILY = Family("Optimizer")
_LEAST_LOSS_SCALE = 100  # a mean over micro-batches or processes divides by less
_UNFREEZE = "Leave some weights trainable. `PeftModel.from_pretrained` freezes its adapter without `is_trainable=True`."
_USUAL_RATE = 1e-6
_FEW_CHANGED = 0.1  # of the weights with a gradient
_LONGEST_STEP = 16  # learning rates: Adam moves no weight so far, unless it rounds by chance


def _stepped(run: Run) -> list[Update]:
    updates = [update for update in run.updates if update.policy_steps]
    require(updates, "no optimizer step on the policy was seen")
    return updates


@FAMILY.rule(
    "stale-gradients",
    "error",
    wrong="Gradients of an earlier optimizer step are applied again.",
    effect="Each step applies the sum of all gradients since the last clearing. Old samples keep pushing, "
    "even those that the clip has stopped.",
    fix="Call `optimizer.zero_grad()` once for each `optimizer.step()`.",
)
def stale_gradients(run: Run) -> Failed | Passed:
    updates = _stepped(run)
    for update in updates:
        backward, step = update.measured.backwards[0], update.policy_steps[0]
        stale = backward.stale & step.with_gradient & (update.policy or backward.stale)
        again = first(later for later in update.policy_steps[1:] if later.repeated & step.with_gradient)
        if stale or again:
            return Failed(
                "gradients are not cleared between optimizer steps",
                f"{counted(len(stale or step.with_gradient), 'parameter tensor')} still held the gradient "
                "of the step before.",
                {"parameters": len(stale or step.with_gradient)},
                [
                    (again.place if again else None, "steps again"),
                    (backward.place, "adds to the old gradient"),
                    (step.place, "applies both"),
                ],
            )
    require(
        any(update.policy_steps[0].with_gradient for update in updates[:-1]),
        "fewer than two steps with a gradient were seen",
    )
    return Passed(f"each of {len(updates)} updates began with no gradient left from a step")


@FAMILY.rule(
    "no-update",
    "error",
    wrong="There is signal, but the policy's weights do not move.",
    effect="The run samples, scores and logs, and the policy learns nothing from the reward.",
    fix="Build the optimizer from the trained model's parameters, and go `backward()`, `step()`, "
    "`zero_grad()`, in that order.",
    needs_rollout=False,
    masked_by=("old-logprob-attached", "advantage-misaligned"),
)
def no_update(run: Run) -> Failed | Passed:
    recording = run.recording
    if "pathless" in recording.places and not any(step.with_gradient for step in recording.steps):
        return Failed(
            "the loss has no path to the weights",
            "The backward pass reaches no parameter that the optimizer holds, so its "
            f"{counted(len(recording.steps), 'step')} had no gradient.",
            {"updates_with_signal": 0, "steps": len(recording.steps)},
            [*at(recording.places, pathless="this reaches no weight"), (recording.steps[0].place, "steps here")],
            fix="Compute the log-probs in the loss with the model that the optimizer holds.",
        )
    require_rollout(run)
    if not run.typical.measured.unit.any():
        return _cut_off(run.typical)
    signal = [update for update in run.updates if update.has_signal and update.measured.complete]
    require(signal, "there was no signal to learn from")
    sound = [update for update in signal if update.has_finite_gradients]
    steps = [step for update in signal for step in update.policy_steps]
    if moved := sum(bool(step.moved & step.with_gradient) for step in steps):
        if undone := _undone(run):
            return undone
        return Passed(f"{counted(moved, 'step')} changed parameters of the policy that had a gradient")
    if not steps and same_weights(run.updates[0].score.source, run.updates[-1].score.source) is False:
        return Passed("the policy's weights changed from update to update, by means that were not seen")
    update = signal[0]
    is_over = recording.ending == "finished" or "cleared" in recording.places
    require(steps or update.measured.steps or is_over or not sound, "no step came while the script was watched")
    require(update.policy, "the policy's weights were not seen")
    reason, where, fix = _why_still(run, steps, update.measured.steps)
    return Failed(
        "the policy's weights do not move",
        f"{counted(len(signal), 'update')} had advantages other than 0, but {reason}.",
        {"updates_with_signal": len(signal), "steps": len(steps)},
        [*where, (update.measured.backwards[0].place, "the gradient is computed here")],
        fix=fix,
        settings=settings.TRAINABLE * (fix == _UNFREEZE),
        symptom_of=() if sound else ("non-finite", "missing-epsilon"),
    )


def _undone(run: Run) -> Failed | None:
    first_pass, *later = (update.score.source for update in run.leading)
    were_moved = all(any(step.moved for u in rollout.updates for step in u.policy_steps) for rollout in run.rollouts)
    if len(later) < 2 or not were_moved or not all(same_weights(first_pass, source) for source in later):
        return None
    return Failed(
        "the policy's steps are undone",
        f"Steps moved its weights, and each of {len(later) + 1} rollouts began with the same ones again.",
        {"updates_with_signal": sum(update.has_signal for update in run.updates), "steps": len(run.steps)},
        [
            (later[-1].weights.copied if later[-1] else None, "they are overwritten here"),
            (run.steps[0].place, "steps here"),
        ],
        fix="Copy weights from the policy that is trained to the others, and never back.",
    )


def _why_still(run: Run, steps: list[Step], others: list[Step]) -> tuple[str, Where, str | None]:
    cleared = at(run.recording.places, cleared="the gradient is cleared here")
    if not steps and not others:
        return "no optimizer step was taken", cleared, None
    step = (steps or others)[0]
    where: Where = [(step.created, "this optimizer"), (step.place, "steps here")]
    if not steps and not any(other.held for other in others):
        return "the optimizer holds no parameter at all", where, _UNFREEZE
    if not steps:
        return "the optimizer holds none of the policy's parameters", where, None
    if not any(step.with_gradient for step in steps):
        return "the gradients were empty at each step", cleared + where[::-1], None
    if all(step.learning_rate == 0 for step in steps):
        return "the learning rate was 0 at each step", where, "Raise the learning rate, and step its schedule."
    return (
        "the steps were too small to change any weight",
        where,
        "Raise the learning rate, or keep the weights in float32.",
    )


def _cut_off(update: Update) -> Failed:
    measured = update.measured
    if "cut" not in measured.places and measured.penalties and not (measured.is_weighted or measured.guessed):
        return Failed(
            "the advantages never multiply the log-probs",
            "They are in the loss, but replayed with +1 and with -1 they gave every token the same gradient: that of "
            "the KL term alone.",
            {"gradient": 0.0},
            [(measured.backwards[0].place, "the backward pass"), *at(measured.places, loss="the loss")],
            fix="Look for a ratio that is a constant, as in a branch for a setting that is not set.",
        )
    require("cut" in measured.places, "the advantages of the replayed update reach no token")
    return Failed(
        "no gradient flows from the advantages to the policy",
        "Replayed with advantages of +1 and of -1, the loss gave every token a gradient of 0.",
        {"gradient": 0.0},
        [
            *at(measured.places, cut="the gradient is cut here", product="the advantage is applied here"),
            (measured.backwards[0].place, "the backward pass"),
        ],
        fix="Keep the new log-probs attached: no `detach()`, `item()` or `no_grad()` between the model and the loss.",
    )


@FAMILY.rule(
    "update-rounded-away",
    "warning",
    wrong="Steps are too small for the weights' type: under 10% of the entries that have a gradient change.",
    effect="A change of less than half the gap between two numbers of that type is lost, and is lost again in each "
    "step. "
    "Only the weights nearest to 0 ever move.",
    fix="Keep the trained weights in float32, and use autocast (`bf16=True`) for speed; or train a float32 "
    "LoRA adapter.",
    masked_by=("no-update",),
)
def update_rounded_away(run: Run) -> Failed | Passed:
    steps = basics.telling_steps(run)
    require(steps, "no step of a torch optimizer was seen with a signal")
    step = max(steps, key=lambda step: step.movement.share if step.movement else 0)
    moved, rate = step.movement, step.learning_rate or 0.0
    assert moved is not None
    detail = f"{moved.share:.1%} of the {moved.dtype} weights with a gradient changed, at a learning rate of {rate:.3g}"
    if moved.share >= _FEW_CHANGED:
        return Passed(detail)
    require(rate >= moved.peak_rate / 2 or moved.within_reach < _FEW_CHANGED, "the learning rate was still warming up")
    require(moved.largest < _LONGEST_STEP * rate, "few weights changed, but by far more than the learning rate")
    return Failed(
        "the steps are rounded away",
        f"In the largest of {counted(len(steps), 'step')}, only {detail}.",
        {"changed_share": moved.share, "dtype": moved.dtype, "learning_rate": rate},
        [(step.created, "this optimizer"), (step.place, "steps here")],
        fix="Raise the learning rate." if moved.dtype in ("float32", "float64") else None,
        settings=settings.PRECISION,
    )


@FAMILY.rule(
    "rate-too-low",
    "warning",
    wrong="The learning rate peaks under 1e-7, or under 1e-6 for a fresh LoRA adapter. With an adapter, 1e-6 itself is "
    "a note: it is TRL's and verl's default, and is meant for all the weights.",
    effect="The update is right, and so small that the reward stays flat for thousands of steps. An adapter begins at "
    "0 and has few directions to move in, so it needs about ten times the rate that the whole model does.",
    fix="Begin with 1e-6 for all the weights, and 1e-5 for an adapter.",
    masked_by=("no-update", "update-rounded-away"),
    is_about_the_task=True,
)
def rate_too_low(run: Run) -> Failed | Passed:
    steps = basics.telling_steps(run)
    moves = [step.movement for step in steps if step.movement]
    require(moves, "no step of a torch optimizer was seen with a signal")
    rate, largest = max(move.peak_rate for move in moves), max(move.largest for move in moves)
    is_adapter, step = any(move.from_zero for move in moves), steps[0]
    detail = f"the learning rate peaks at {rate:.3g}, and the largest change of a sampled weight was {largest:.2g}"
    if (rate > _USUAL_RATE if is_adapter else rate >= _USUAL_RATE / 10) or largest > _LONGEST_STEP * rate:
        return Passed(detail)
    # A rate that is set by hand in each step, or by a cycle, does not tell of its peak.
    is_peak = all((each.learning_rate or 0) <= rate for each in run.steps)
    require(is_peak and len({move.peak_rate for move in moves}) == 1 < len(moves), "the rate may be warming up")
    return Failed(
        "the learning rate is too low" + " for an adapter" * is_adapter,
        f"{'The matrices that are trained began at 0; ' * is_adapter or 'Here '}{detail}.",
        {"learning_rate": rate, "largest_change": largest, "adapter": is_adapter},
        [(step.created, "this optimizer"), (step.place, "steps here")],
        level="note" if rate == _USUAL_RATE else None,
        settings=settings.RATE,
    )


@FAMILY.rule(
    "grad-clip-misplaced",
    "error",
    wrong="Gradient clipping runs before the backward pass or after the step.",
    effect="The gradient that is applied is never clipped, so one bad batch can wreck the policy.",
    fix="Clip between the last `backward()` and `step()`.",
)
def grad_clip_misplaced(run: Run) -> Failed | Passed:
    updates, policy = [update for update in _stepped(run) if update.measured.complete], run.typical.policy
    clips = [clip for clip in run.recording.clips if not policy or not policy.isdisjoint(clip.held)]
    clips = [
        clip
        for clip in clips
        if updates and clip.time > max((s.time for s in run.recording.steps if s not in run.steps), default=0)
    ]
    require(clips, "the script does not clip gradients with torch's own functions")
    for update in updates:
        if (factor := update.policy_steps[0].after_clip) < 1 / _LEAST_LOSS_SCALE:
            return Failed(
                "gradients are clipped while they are still scaled",
                f"After the clip to {clips[0].limit:g}, they were divided by {1 / factor:.0f} before the step.",
                {"limit": clips[0].limit, "when": "before unscaling"},
                [(clips[0].place, "clipped here"), (update.policy_steps[0].place, "unscaled here")],
                fix="Call `scaler.unscale_(optimizer)` before the clip.",
            )
        opening, closing = update.measured.backwards[0], update.measured.backwards[-1]
        if clip := first(clip for clip in clips if opening.time < clip.time < closing.time):
            return Failed(
                "gradients are clipped before the last backward pass of a step",
                f"Each clip to {clip.limit:g} shrinks the micro-batches so far, and so the later ones count for more.",
                {"limit": clip.limit, "when": "between backward passes"},
                [(clip.place, "clipped here"), (closing.place, "and added to here")],
            )
    windows = [(update.measured.backwards[-1], update.policy_steps[0]) for update in updates]
    if guarded := sum(any(backward.time < clip.time < step.time for clip in clips) for backward, step in windows):
        return Passed(f"the gradients were clipped between the last backward pass and {counted(guarded, 'step')}")
    (backward, step), clip = windows[0], clips[0]
    when = "before the backward pass" if clip.time < backward.time else "after the step"
    return Failed(
        f"gradients are clipped {when}",
        f"Nothing limits them to {clip.limit:g} between `backward()` and `step()`.",
        {"limit": clip.limit, "when": when},
        [(clip.place, "clipped here"), (backward.place, "the backward pass"), (step.place, "the step")],
    )


def _first_blowup(run: Run) -> Blowup | None:
    """One that no tie explains, if there is one. What begins inside the network later is the ruin of the first."""
    if run.recording.stretch and run.recording.stretch.blowup:
        return run.recording.stretch.blowup
    found = [update.measured.blowup for update in run.updates if update.measured.blowup]
    own = found[:1] + list(itertools.takewhile(lambda blowup: blowup.operation, found[1:]))
    return first(blowup for blowup in own if not blowup.from_tie) or first(own)


@FAMILY.rule(
    "non-finite",
    "error",
    wrong="A NaN or inf reached the loss or a gradient.",
    effect="One such step ruins every weight. If such steps are skipped, those batches teach nothing.",
    fix="Mend the operation where it begins. Masking afterwards does not help the gradient, as 0 times inf is "
    "NaN: mask its input.",
    needs_rollout=False,
)
def non_finite(run: Run) -> Failed | Passed:
    blowup, failure = _first_blowup(run), run.recording.failure
    if blowup is None:
        if failure is None or failure.operation is None or failure.inside_network:
            require_rollout(run)
            return Passed(
                f"the losses and gradients of {counted(len(run.updates), 'update')} were finite, or a loss "
                "scaler's to skip"
            )
        return Failed(
            f"`{failure.operation}` gave a NaN, which ended the script",
            "Its inputs held none.",
            {"operation": failure.operation},
            at(failure.places, origin="it begins here", raised="and is noticed here"),
            symptom_of=("missing-epsilon",) if failure.division else (),
            explains_crash=True,
        )
    start = f"It begins in `{blowup.operation}`" if blowup.operation else "It begins inside the network"
    if blowup.operation in ("tensor", "array", "as_tensor"):
        start = "It is in the numbers given to this line"
    return Failed(
        f"a non-finite value reached {'the loss' if blowup.in_loss else 'the gradient, under a finite loss'}",
        f"{start}, as {blowup.kind}.",
        {"operation": blowup.operation, "kind": blowup.kind, "pass": "forward" if blowup.in_loss else "backward"},
        at(blowup.places, origin="it begins here", onward="and spreads from here", backward="the backward pass"),
        symptom_of=("missing-epsilon",) if blowup.from_tie else (),
        explains_crash=True,
    )
