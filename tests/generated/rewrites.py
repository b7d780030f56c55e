"""Other ways to write the same algorithm. These are candidates: `proven_rewrites` keeps those the gradient confirms."""

import ast
import textwrap
from collections import defaultdict

from .survey import DRAWS, survey
from .syntax import Variant, call, in_turns, named, splice, text

SEEDERS = {"seed", "manual_seed", "set_seed", "default_rng", "Random", "RandomState"}

# A call is replaced by one to a helper with the same signature, so Python binds the arguments and runs them once.
# name: (parameters, how to get a table `x` and `ids`, what to return of the `picked` entries)
PICKED_BY = {
    "gather": ("input, dim, index", "input, index[..., 0]", "picked[..., None]"),
    "take_along_dim": ("input, indices, dim", "input, indices[..., 0]", "picked[..., None]"),
    "log_prob": ("dist, value", "dist.logits, value.long()", "picked"),
    "nll_loss": ("input, target, reduction", "input.movedim(1, -1), target", "-picked"),
    "cross_entropy": (
        "input, target, reduction, ignore_index=-100",
        "input.movedim(1, -1).log_softmax(-1), target.clamp(min=0)",
        "-picked * (target != ignore_index)",
    ),
}
HOT = "torch.nn.functional.one_hot(ids, x.size(-1))"
PICKS = {
    "gather": "x.gather(-1, ids[..., None])[..., 0]",
    "take_along_dim": "torch.take_along_dim(x, ids[..., None], -1)[..., 0]",
    "advanced indexing": "x.reshape(-1, x.size(-1))[torch.arange(ids.numel()), ids.flatten()].view(ids.shape)",
    "one-hot product": f"(x * {HOT}).sum(-1)",
    "einsum": f"torch.einsum('...v,...v->...', x, {HOT}.to(x.dtype))",
    "boolean mask": f"x[{HOT}.bool()].view(ids.shape)",
    "flat index": "x.flatten()[torch.arange(ids.numel()).view(ids.shape) * x.size(-1) + ids]",
    "nll_loss": "-torch.nn.functional.nll_loss(x.reshape(-1, x.size(-1)), ids.flatten(), reduction='none')"
    ".view(ids.shape)",
    "matrix product": f"(x[..., None, :] @ {HOT}.to(x.dtype)[..., None])[..., 0, 0]",
}
REDUCE, COUNT = "x, dim=None, keepdim=False", "(x.numel() if dim is None else x.size(dim))"
# names: (parameters, {rewrite: body})
ANYWHERE = {
    "log_softmax": ("x, dim", {"minus logsumexp": "x - x.logsumexp(dim, True)", "log": "x.softmax(dim).log()"}),
    "logsumexp": ("x, dim", {"log of a sum": "x.exp().sum(dim).log()"}),
}
SAMPLERS = {
    "multinomial": (
        "p, num_samples, generator=None",
        {
            # No gradient vouches for a sampler, so the view makes any draw of several samples crash.
            "Categorical": "torch.distributions.Categorical(probs=p).sample().view(*p.shape[:-1], num_samples)",
            "Gumbel-max": "(p.log() - (-torch.rand(p.shape, generator=generator).log()).log()).argmax(-1)"
            ".view(*p.shape[:-1], num_samples)",
        },
    ),
    "sample": ("d", {"Gumbel-max": "(d.logits - (-torch.rand(d.logits.shape).log()).log()).argmax(-1)"}),
}
IN_THE_LOSS = {
    "mean": (
        REDUCE,
        {
            "sum over n": f"x.sum(dim, keepdim=keepdim) / {COUNT}",
            "matrix product": "((x.flatten() if dim is None else x.movedim(dim, -1))"
            f" @ x.new_full([{COUNT}], 1 / {COUNT})).view(x.sum(dim, keepdim=keepdim).shape)",
        },
    ),
    "std": (
        REDUCE,
        {
            "root of var": "x.var(dim, keepdim=keepdim).sqrt()",
            "norm": f"(x - x.mean(dim, keepdim=True)).norm(dim=dim, keepdim=keepdim) / ({COUNT} - 1) ** 0.5",
        },
    ),
    "std_mean": (REDUCE, {"two calls": "x.std(dim, keepdim=keepdim), x.mean(dim, keepdim=keepdim)"}),
    "min minimum": ("a, b", {"negated max": "-torch.maximum(-a, -b)", "where": "torch.where(a < b, a, b)"}),
    "max maximum": ("a, b", {"negated min": "-torch.minimum(-a, -b)", "where": "torch.where(a > b, a, b)"}),
    "clamp clip": (
        "x, min=-torch.inf, max=torch.inf",
        {
            "min and max": "torch.minimum(torch.maximum(x, torch.tensor(min)), torch.tensor(max))",
            "where": "torch.where(x < min, min, torch.where(x > max, max, x))",
        },
    ),
}
ROUND_TRIPS = {"a list": "torch.tensor({}.tolist())", "NumPy": "torch.from_numpy({}.numpy().copy())"}
# name: (what happens to each tensor that a scoring call is given, how its result is put back)
LAYOUTS = {
    "rows reversed": ("a.flip(0)", ".flip(0)"),
    "rows rotated": ("a.roll(1, 0)", ".roll(-1, 0)"),
    "a padding row": ("torch.cat([a, a[:1]])", "[:-1]"),
    "a padding column": ("torch.cat([a, a[:, -1:]], 1)", "[:, :-1]"),
}
RELAID = """move = lambda a: {} if torch.is_tensor(a) else a
return f(*map(move, args), **{{key: move(a) for key, a in kwargs.items()}}){}"""
AUTOGRAD = """nodes, seen = [loss.grad_fn], set()
for node in nodes:
    fresh = [child for child in dict(node.next_functions) if child is not None and child not in seen]
    seen.update(fresh)
    nodes += fresh
leaves = [node.variable for node in nodes if hasattr(node, "variable")]
for p, g in zip(leaves, torch.autograd.grad(loss, leaves)):
    p.grad = g.clone() if p.grad is None else p.grad + g"""


def rewrites(source, seed=0):
    """Every candidate, in an order fixed by the source and the seed."""
    found, kinds = survey(source), defaultdict(list)
    # The helper goes after the opening imports, since `from __future__` must come first.
    body = found.nodes[0].body
    opening = next(i for i, node in enumerate(body) if not isinstance(node, ast.Import | ast.ImportFrom | ast.Expr))
    top = body[opening - 1].end_lineno if opening else 0

    def add(name, node, new, parameters=None, body="", **fields):
        lines, helper = splice(source, {node: new}).splitlines(keepends=True), ""
        if parameters:
            helper = f"import torch\n\n\ndef _rewritten({parameters}):\n{textwrap.indent(body, '    ')}\n\n\n"
        edited = "".join([*lines[:top], helper, *lines[top:]])
        variant = Variant(named(name, node), edited, node.lineno + helper.count("\n"), **fields)
        kinds[name.split(" as ")[0]].append(variant)  # by what is rewritten, or the many picks would fill the sample

    for node in found.nodes:
        if isinstance(node, ast.Call):
            _calls(node, found, add)
    ids = [node for node, facts in found.seen.items() if call(node).name in DRAWS and not facts.floating]
    advantages = [node for node in found.advantages if not isinstance(node, ast.Name)]
    for what, nodes in {"ids": ids, "rewards": found.rewards, "advantages": advantages}.items():
        for node in filter(found.seen.__contains__, dict.fromkeys(nodes)):
            trips = ROUND_TRIPS if found.seen[node].tensor else {"NumPy": "__import__('numpy').array({})[()]"}
            for way, template in trips.items():
                add(f"{what} as {way} and back", node, template.format(text(node)))
    seeds = [node.args[0] for node in found.nodes if call(node).name in SEEDERS and node.args]
    for step in (1, 2, 3) if seeds else ():
        edited = splice(source, {node: f"{text(node)} + {step}" for node in seeds})
        kinds["seeds"].append(Variant(named(f"seeds plus {step}", seeds[0]), edited, seeds[0].lineno, False))
    return [variant for _, variant in in_turns(kinds, source, seed)]


def _calls(node, found, add):
    (name, args, method), facts = call(node), found.seen.get(node)
    keywords = [ast.unparse(keyword) for keyword in node.keywords]
    redirected = f"_rewritten({', '.join([*map(ast.unparse, args), *keywords])})"
    tables = [(ANYWHERE, True), (SAMPLERS, False)] if facts and facts.tensor else []
    tables += [(IN_THE_LOSS, True)] if node in found.roles and args and _is_tensor(args[0], found) else []
    for table, keeps_stream in tables:
        for parameters, bodies in (entry for names, entry in table.items() if name in names.split()):
            for way, body in bodies.items():
                add(f"{name} as {way}", node, redirected, parameters, f"return {body}", keeps_stream=keeps_stream)
    if name in PICKED_BY and isinstance(node.func, ast.Attribute) and facts and facts.stage:
        parameters, unpacked, result = PICKED_BY[name]
        for way, pick in PICKS.items():
            if way != name:
                body = f"x, ids = {unpacked}\npicked = {pick}\nreturn {result}"
                add(f"{name} as {way}", node, redirected, parameters, body)
    if name == "exp" and node in found.roles and isinstance(getattr(args[0], "op", None), ast.Sub):
        quotient = f"_rewritten({text(args[0].left)}, {text(args[0].right)})"
        add("exp as a quotient", node, quotient, "a, b", "return a.exp() / torch.as_tensor(b).exp()")
    if name == "backward" and args:
        loss = args[-1]  # `loss.backward()` or `accelerator.backward(loss)`
        add("backward as autograd.grad", node, f"_rewritten({text(loss)})", "loss", AUTOGRAD)
        for way, scale in (("a quarter", 0.25), ("its triple", 3.0)):
            add(f"loss as {way}", loss, f"{scale} * {text(loss)}", scale=scale)
    # The script's own call from ids or states to logits or log-probs, not a layer deep in the model.
    own = (method and args[0] not in found.seen) or isinstance(node.func, ast.Name)
    if own and facts and facts.stage and facts.ndim and any(_is_tensor(arg, found) for arg in node.args):
        in_loss = any(f.stage == "loss" and found.scope[n] is found.scope[node] for n, f in found.seen.items())
        if in_loss and not any(arg in found.seen and found.seen[arg].stage for arg in node.args):
            relaid = f"_rewritten({', '.join([*map(ast.unparse, [node.func, *node.args]), *keywords])})"
            for way, parts in LAYOUTS.items():
                add(way, node, relaid, "f, /, *args, **kwargs", RELAID.format(*parts))


def _is_tensor(node, found):
    return node in found.seen and found.seen[node].tensor
