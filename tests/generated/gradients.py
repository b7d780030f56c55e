"""The real gradient of a script, read with no checker, so that labels share no mistake with what they will judge."""

import functools
import multiprocessing
import os
import pickle
import random
import runpy
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROLLOUTS, UPDATES = 3, 6
TIMEOUT = 60  # seconds; a busy machine must not pass for a hang
CHANGE = 1e-2  # between unit vectors; above what bfloat16 rounding does
ROUNDING = 1e-4  # float32, summed in another order
DRIFT = 1e-6  # weights this close draw the same samples


class Trace(NamedTuple):
    """One flat array for each update: the gradient before clipping, and the weights it was taken at."""

    gradients: list
    weights: list


def trace(source, wanted=None):
    """The script's first updates, or None if it crashes, hangs or never updates.

    Given `wanted`, a picklable test of the trace, the script must also pass it and then run to its end.
    """
    return in_child(functools.partial(_trace, wanted), source)


def _trace(wanted, source, finish):
    def decide(result):
        if not result.gradients or (wanted and not wanted(result)):
            finish(None)
        if not wanted:
            finish(result)

    finish(record(source, decide))


def changes(original, other):
    """The updates whose gradient is no positive multiple of the original's, while the weights still agree."""
    found = []
    for update, (a, at, b, bt) in enumerate(zip(*original, *other, strict=False)):
        if at.shape != bt.shape or np.abs(at - bt).max() > DRIFT:
            break
        if not np.isfinite(b).all() or np.linalg.norm(_unit(a) - _unit(b)) > CHANGE:
            found.append(update)
    return found


def _unit(gradient):
    return gradient / (np.linalg.norm(gradient) or 1)


def same(original, other, scale=1.0):
    """Whether the first gradient is `scale` times the original's, up to rounding. Zeros on both sides prove nothing."""
    for a, b in zip(original.gradients, other.gradients, strict=False):
        if a.any() or b.any():
            return a.shape == b.shape and bool(np.linalg.norm(a - b / scale) <= ROUNDING * np.linalg.norm(a))
    return False


def in_child(job, source):
    """What `job(source, finish)` passes to `finish`, which ends the child on the spot."""
    with tempfile.TemporaryDirectory() as folder:
        child = multiprocessing.get_context("forkserver").Process(target=_child, args=(job, source, folder))
        child.start()
        child.join(TIMEOUT)
        if child.is_alive():
            child.kill()
            child.join()
        result = Path(folder, "result")
        return pickle.loads(result.read_bytes()) if child.exitcode == 0 and result.exists() else None


def _child(job, source, folder):
    def finish(result):
        Path(folder, "result").write_bytes(pickle.dumps(result))
        os._exit(0)

    os.environ["OMP_NUM_THREADS"] = "1"
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    job(source, finish)


def graph(loss):
    """The loss's autograd nodes, inputs first."""
    seen, stack = set(), [(loss.grad_fn, False)]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node is not None and node not in seen:
            seen.add(node)
            stack += [(node, True), *((child, False) for child, _ in node.next_functions)]


def record(source, on_trace, on_loss=lambda loss: None):
    """Runs the script in this process, which it patches for good. `on_trace` gets the Trace once it is complete."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    result, trained, pending, streams, complete = Trace([], []), [], [], [], False
    backward, grad, add_group = torch.autograd.backward, torch.autograd.grad, torch.optim.Optimizer.add_param_group

    def flat(tensors):
        return torch.cat([tensor.detach().flatten().double() for tensor in tensors]).numpy()

    def close():
        nonlocal complete
        if not complete:
            complete, torch.autograd.backward, torch.autograd.grad = True, backward, grad
            on_trace(result)

    def commit(*_):
        if complete or not pending:  # a second optimizer's step belongs to the same update
            return
        gradient, weights, stream = pending.pop()
        streams.append(stream)
        # A shuffle counts as a rollout too, which only ends the trace early. If the global generators never move,
        # the script draws from its own, and any update may have had a rollout.
        rollouts = len(set(streams))
        if rollouts == 1 and len(streams) > ROLLOUTS:
            close()
            return
        result.gradients.append(gradient)
        result.weights.append(weights)
        if rollouts == ROLLOUTS or len(streams) == UPDATES or not np.isfinite(gradient).all():
            close()

    def before(loss):
        on_loss(loss)
        if not trained:  # no optimizer; sorted, since a variant may reach the leaves in another order
            leaves = [node.variable for node in graph(loss) if hasattr(node, "variable")]
            trained.extend(sorted(leaves, key=lambda p: (p.shape, p.sum().item())))
        if pending and not np.array_equal(pending[0][1], flat(trained)):  # updated by hand
            commit()

    def after(returned):
        """Reading now, and not at the step, comes before every kind of clipping."""
        gradient = flat((torch.zeros_like(p) if p.grad is None else p.grad) + returned.get(p, 0) for p in trained)
        stream = pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
        pending[:] = [(gradient, flat(trained), stream)]
        if not np.isfinite(gradient).all():  # the script may skip this step, or crash on the next draw
            commit()

    def watched_backward(loss, *args, **kwargs):
        before(loss)
        backward(loss, *args, **kwargs)
        after({})

    def watched_grad(loss, inputs, *args, **kwargs):
        inputs = [inputs] if torch.is_tensor(inputs) else list(inputs)
        before(loss)
        grads = grad(loss, inputs, *args, **kwargs)
        after({p: g for p, g in zip(inputs, grads, strict=True) if g is not None})
        return grads

    def watched_add_group(optimizer, group):
        add_group(optimizer, group)
        trained.extend(p for p in optimizer.param_groups[-1]["params"] if p.requires_grad)

    torch.autograd.backward, torch.autograd.grad = watched_backward, watched_grad
    torch.optim.Optimizer.add_param_group = watched_add_group
    register_optimizer_step_pre_hook(commit)
    torch.set_num_threads(1)
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # for a script that sets none
        seed(0)
    sys.argv = ["trainer.py"]
    Path("trainer.py").write_text(source, encoding="utf-8")
    try:
        runpy.run_path("trainer.py", run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    commit()
    close()
    return result
