"""Audits the gradient's way on from the network's output: through the backward pass, and into the weights."""

from __future__ import annotations

import itertools

import numpy as np

from grpo_debug.check.facts.ledger import Audit, Misfit
from grpo_debug.check.facts.run import Run
from grpo_debug.check.model import Gap
from grpo_debug.check.recording.schema import Step, Where, parameters, require, same_weights
from grpo_debug.outcomes import counted


def of_steps(run: Run, audit: Audit) -> None:
    moved = [u for u in run.updates if u.has_signal and any(step.moved & step.with_gradient for step in u.policy_steps)]
    require(moved, "no step was seen to apply a gradient from the advantages")
    lost = [
        u for u in run.updates if u.has_signal and u.has_finite_gradients and u.measured.complete and not u.policy_steps
    ]
    require(not lost, f"the gradients of {len(lost)} updates were never applied")
    steps = [step for update in moved for step in update.policy_steps]
    if run.recording.processes == 1:  # several may average their gradients by hand
        _handover(steps, audit)
    _unheld_parameters(run, steps, audit)
    _other_writes(run, steps, audit)
    _lost_state(run, audit)


def _other_writes(run: Run, steps: list[Step], audit: Audit) -> None:
    for earlier, later in itertools.combinations(run.leading, 2):
        source, undone = later.score.source, later.moves(earlier.score.time, later.score.time)
        if source and source.weights.copied and undone and same_weights(earlier.score.source, source):
            detail = f"the policy is set back to the weights that it had {counted(len(undone), 'step')} before"
            where: Where = [(source.weights.copied, "overwritten here"), (undone[0].place, "this step is lost")]
            audit.misfits.append(Misfit("step", detail, None, audit.tokens, where))
    if any(step.finds_other_weights for step in steps[1:]):
        reason = "the policy's weights are also written to outside its optimizer"
        audit.gaps.append(Gap("step", reason, "Leave out that copy, average or decay for one check."))


def _lost_state(run: Run, audit: Audit) -> None:
    openers = [step for rollout in run.rollouts for update in rollout.updates[:1] for step in update.policy_steps[:1]]
    if len(openers) > 2 and all(step.starts_afresh and step.with_gradient for step in openers):
        detail = f"the optimizer had no state at the start of each of {len(openers)} rollouts, so its moments are lost"
        where = [(openers[-1].created, "this optimizer"), (openers[-1].place, "steps here")]
        audit.misfits.append(Misfit("step", detail, None, audit.tokens, where))


def _handover(steps: list[Step], audit: Audit) -> None:
    if step := next((step for step in steps if step.turned), None):
        detail = "between the backward pass and the step, some parameters' gradients are dropped or replaced by others"
        where = [(step.turned, "changed here"), (step.place, "applied here")]
        audit.misfits.append(Misfit("step", detail, step.altered or None, audit.tokens, where))
    elif any(step.altered for step in steps):
        reason = "between the backward pass and the step, the gradients were changed by more than a common factor"
        audit.gaps.append(Gap("step", reason, "Leave them as they are for one check, or clip with torch's functions."))


def _unheld_parameters(run: Run, steps: list[Step], audit: Audit) -> None:
    held, policy, first = frozenset().union(*(step.held for step in run.steps)), run.typical.policy, steps[0]
    sampling = frozenset().union(*(parameters(call.source) for update in run.leading for call in update.calls[:1]))
    if unused := (sampling & held - policy).difference(*(step.with_gradient for step in run.steps)):
        reason = f"{len(unused)} parameter tensors that the optimizer holds take part in sampling, and not in scoring"
        audit.gaps.append(Gap("step", reason, "Score with every layer and adapter that samples, or freeze them."))
    unheld = (frozenset().union(*(step.passed_over for step in run.steps)) - held) & policy
    if not unheld:
        return
    detail = f"{len(unheld)} of the policy's {len(policy)} parameter tensors get a gradient that no optimizer applies"
    if lost := sum(first.sizes.get(address, 0.0) for address in unheld):
        share = np.sqrt(lost / sum(first.sizes.get(address, 0.0) for address in policy))
        where = [(first.created, "this optimizer"), (first.place, "steps here")]
        audit.misfits.append(Misfit("step", detail, float(share), audit.tokens, where))
    else:
        audit.gaps.append(Gap("step", detail, "Give them to the optimizer, or freeze them."))


def of_backward_pass(run: Run, audit: Audit) -> None:
    sources = [score.source for score in run.typical.measured.scores if score.source and score.source.cut]
    starved = [[step.starved.get(address) for address in run.typical.policy] for step in run.typical.policy_steps]
    if passes := [place for places in starved for place in places if place]:
        detail = (
            f"{len(passes)} parameter tensors that the optimizer holds are run with no gradient in the scoring pass"
        )
        audit.misfits.append(Misfit("backward pass", detail, None, audit.tokens, [(passes[0], "no gradient here")]))
    elif severed := next((source for source in sources if source.severed), None):
        detail = "the logits are computed from a detached activation, so no gradient reaches what came before it"
        where = [(severed.cut, "detached here"), (severed.place, "the scoring pass")]
        audit.misfits.append(Misfit("backward pass", detail, None, audit.tokens, where))
    elif lines := [location.line for source in sources if source.cut for location in source.cut.user[:1]]:
        reason = f"line {lines[0]} detaches an activation of the scoring pass, which may cut off part of the gradient"
        audit.gaps.append(Gap("gradient", reason, "Leave out that `detach()` for one check, to verify the rest."))
