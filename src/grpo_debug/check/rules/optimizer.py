"""Does each gradient reach the weights, once, and finite?"""

from __future__ import annotations

from grpo_debug.check.analysis import failures, numerics
from grpo_debug.check.analysis.run import Run, Update
from grpo_debug.check.capture.tape import Step, ancestors, descendants, same_weights
from grpo_debug.check.rules import places
from grpo_debug.check.rules.base import Family, Fault, Place, first, require, require_rollout
from grpo_debug.outcomes import counted

FAMILY = Family("Optimizer")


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
def stale_gradients(run: Run) -> Fault | None:
    updates = _stepped(run)
    for update in updates:
        backward, step = update.backwards[0], update.policy_steps[0]
        stale = backward.stale & step.with_gradient & (update.policy or backward.stale)
        again = first(later for later in update.policy_steps[1:] if later.repeated & step.with_gradient)
        if stale or again:
            return Fault(
                "gradients are not cleared between optimizer steps",
                f"{counted(len(stale or step.with_gradient), 'parameter tensor')} still held the gradient "
                "of the step before.",
                {"parameters": len(stale or step.with_gradient)},
                [
                    (again.site if again else None, "steps again"),
                    (backward.site, "adds to the old gradient"),
                    (step.site, "applies both"),
                ],
            )
    require(
        any(update.policy_steps[0].with_gradient for update in updates[:-1]),
        "fewer than two steps with a gradient were seen",
    )
    return None


@FAMILY.rule(
    "no-update",
    "error",
    wrong="There is signal, but the policy's weights do not move.",
    effect="The run samples, scores and logs, and the policy learns nothing from the reward.",
    fix="Build the optimizer from the trained model's parameters, and go `backward()`, `step()`, "
    "`zero_grad()`, in that order.",
    masked_by=("old-logprob-attached", "advantage-misaligned"),
)
def no_update(run: Run) -> Fault | None:
    if not run.typical.probe.unit.any() and not (run.typical.probe.slots == -2).any():
        return _cut_off(run.typical)
    signal = [update for update in run.updates if update.has_signal and update.period.complete]
    require(signal, "there was no signal to learn from")
    sound = [update for update in signal if update.has_finite_gradients]
    steps = [step for update in signal for step in update.policy_steps]
    if any(step.moved & step.with_gradient for step in steps):
        return None
    if not steps and same_weights(run.updates[0].score.source, run.updates[-1].score.source) is False:
        return None  # moved by means that we do not see
    update = signal[0]
    require(
        steps or update.steps or run.finished or update.period.cleared or not sound,
        "no step came while the script was watched",
    )
    require(update.policy, "the policy's weights were not seen")
    reason, where, fix = _why_still(update, steps)
    return Fault(
        "the policy's weights do not move",
        f"{counted(len(signal), 'update')} had advantages other than 0, but {reason}.",
        {"updates_with_signal": len(signal), "steps": len(steps)},
        [*where, (update.backwards[0].site, "the gradient is computed here")],
        fix=fix,
        symptom_of=() if sound else ("non-finite", "missing-epsilon"),
    )


def _why_still(update: Update, steps: list[Step]) -> tuple[str, list[Place], str | None]:
    cleared: Place = (update.period.cleared, "the gradient is cleared here")
    if not steps and not update.steps:
        return "no optimizer step was taken", [cleared], None
    step = (steps or update.steps)[0]
    where: list[Place] = [(step.created, "this optimizer"), (step.site, "steps here")]
    if not steps:
        return "the optimizer holds none of the policy's parameters", where, None
    if not any(step.with_gradient for step in steps):
        return "the gradients were empty at each step", [cleared, *where[::-1]], None
    if all(step.learning_rate == 0 for step in steps):
        return "the learning rate was 0 at each step", where, "Raise the learning rate, and step its schedule."
    return (
        "the steps were too small to change any weight",
        where,
        "Raise the learning rate, or keep the weights in float32.",
    )


def _cut_off(update: Update) -> Fault:
    found = update.structure
    scored = descendants(found.values, found.scores)
    used = {parent for product in found.products for parent in ancestors([product])}
    cut = first(
        v
        for v in found.values
        if v in scored and v in used and not v.requires_grad and (v in found.scores or v.inputs[0].requires_grad)
    )
    require(cut, "the advantages of the replayed update reach no token")
    return Fault(
        "no gradient flows from the advantages to the policy",
        "Replayed with advantages of +1 and of -1, the loss gave every token a gradient of 0.",
        {"gradient": 0.0},
        [
            (cut, "the gradient is cut here"),
            (places.product(update), "the advantage is applied here"),
            (update.backwards[0].site, "the backward pass"),
        ],
        fix="Keep the new log-probs attached: no `detach()`, `item()` or `no_grad()` between the model and the loss.",
    )


@FAMILY.rule(
    "grad-clip-misplaced",
    "error",
    wrong="Gradient clipping runs before the backward pass or after the step.",
    effect="The gradient that is applied is never clipped, so one bad batch can wreck the policy.",
    fix="Clip between the last `backward()` and `step()`.",
)
def grad_clip_misplaced(run: Run) -> Fault | None:
    updates = [update for update in _stepped(run) if update.period.complete]
    clips = [
        (u, clip) for u in updates for clip in u.period.clips if not u.policy or not u.policy.isdisjoint(clip.held)
    ]
    require(clips, "the script does not clip gradients with torch's own functions")
    for update in dict.fromkeys(update for update, _ in clips):
        backward, step = update.backwards[-1], update.policy_steps[0]
        own = [clip for owner, clip in clips if owner is update]
        if not any(backward.time < clip.time < step.time for clip in own):
            clip = own[0]
            when = "before the backward pass" if clip.time < backward.time else "after the step"
            return Fault(
                f"gradients are clipped {when}",
                f"Nothing limits them to {clip.limit:g} between `backward()` and `step()`.",
                {"limit": clip.limit, "when": when},
                [(clip.site, "clipped here"), (backward.site, "the backward pass"), (step.site, "the step")],
            )
    return None


@FAMILY.rule(
    "non-finite",
    "error",
    wrong="A NaN or inf reached the loss or a gradient.",
    effect="One such step ruins every weight. If such steps are skipped, those batches teach nothing.",
    fix="Mend the operation where it begins. Masking afterwards does not help the gradient, as 0 times inf is "
    "NaN: mask its input.",
    needs_rollout=False,
)
def non_finite(run: Run) -> Fault | None:
    blowups = numerics.blowups(run)
    blowup = first(b for b in blowups if not (b.origin and failures.divides_by_zero(b.origin))) or first(blowups)
    if blowup is None:
        origin = run.failure.origin if run.failure else None
        if run.failure is None or origin is None or origin.wide:
            require_rollout(run)
            return None
        return Fault(
            f"`{origin.name}` gave a NaN, which ended the script",
            "Its inputs held none.",
            {"operation": origin.name},
            [(origin, "it begins here"), (run.failure.site, "and is noticed here")],
            symptom_of=("missing-epsilon",) if run.failure.division else (),
            explains_crash=True,
        )
    origin, reached = blowup.origin, "the loss" if blowup.in_loss else "the gradient, under a finite loss"
    inside = origin is None or origin.name == "network"
    entered = origin is not None and origin.name in ("tensor", "array", "as_tensor")
    start = (
        "It begins inside the network"
        if inside
        else "It is in the numbers given to this line"
        if entered
        else f"It begins in `{origin and origin.name}`"
    )
    return Fault(
        f"a non-finite value reached {reached}",
        f"{start}, as {blowup.kind}.",
        {
            "operation": origin.name if origin else None,
            "kind": blowup.kind,
            "pass": "forward" if blowup.in_loss else "backward",
        },
        [
            (origin or places.network(blowup.update.score), "it begins here"),
            (
                first(
                    step
                    for step in blowup.path
                    if origin
                    and step.site
                    and origin.site
                    and step.site.locations()[:1] != origin.site.locations()[:1]
                    and step.name != "item"
                ),
                "and spreads from here",
            ),
            (blowup.backward.site, "the backward pass"),
        ],
        symptom_of=("missing-epsilon",) if origin and failures.divides_by_zero(origin) else (),
        explains_crash=True,
    )
