"""Finds a script's advantage, mask and loss code from the values its expressions take in one run, not from names.

The loss is what lies between the log-probs and `backward()` in the autograd graph. The advantage grows out of a
subtraction whose results sum to zero, and what is centred there is the rewards. A mask is a 0/1 operand of either.
"""

import ast
import builtins
import functools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from .gradients import graph, in_child, record
from .syntax import call, label, span

LOG_PROBS = ("LogSoftmax", "Logsumexp", "LogBackward")  # the autograd nodes at which the model ends
DRAWS = {"multinomial", "sample", "generate", "searchsorted", "bernoulli", "argmax", "one_hot"}


@dataclass
class Seen:
    """What one numeric expression gave, over all its evaluations."""

    tensor: bool
    ndim: int
    floating: bool
    first: float
    data: bool = False  # an array, or a float that varies: no hyper-parameter
    binary: bool = True
    total: float = 0.0
    mass: float = 0.0
    under_no_grad: bool = False
    stage: str = ""  # "model" or "loss", if its gradient was taken


class _Instrument(ast.NodeTransformer):
    def visit(self, node):
        if isinstance(node, ast.pattern):
            return node
        self.generic_visit(node)
        computed = isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare)
        if computed or (isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Load)):
            return ast.Call(ast.Name("_see", ast.Load()), [ast.Constant(span(node)), node], [])
        return node


def _observe(source, finish):
    import torch

    seen, makers = {}, defaultdict(set)

    def see(key, value):
        tensor = torch.is_tensor(value)
        array = value.detach().double().numpy() if tensor else value
        if not isinstance(array, int | float | np.number | np.ndarray) or np.asarray(array).dtype.kind not in "biuf":
            return value
        array = np.asarray(array)
        total, floating = float(array.sum()), value.is_floating_point() if tensor else array.dtype.kind == "f"
        facts = seen.setdefault(key, Seen(tensor, array.ndim, floating, total))
        facts.data |= tensor or array.ndim > 0 or (floating and total != facts.first)
        facts.binary &= array.ndim > 0 and bool(((array == 0) | (array == 1)).all())
        facts.total += total
        facts.mass += float(np.abs(array).sum())
        facts.under_no_grad |= not torch.is_grad_enabled()
        if tensor and value.grad_fn:
            makers[value.grad_fn].add(key)
        return value

    def on_loss(loss):
        past_model = set()
        for node in graph(loss):
            inside = any(child in past_model for child, _ in node.next_functions)
            if inside or node.name().startswith(LOG_PROBS):
                past_model.add(node)
            for key in makers.pop(node, ()):
                seen[key].stage = "loss" if inside and seen[key].stage != "model" else "model"

    builtins._see = see
    record(ast.unparse(_Instrument().visit(ast.parse(source))), lambda _: finish(seen), on_loss)


class Survey:
    """`roles` maps expressions to "advantage", "mask" or "loss"; `rewards` and `advantages` list their sources."""

    def __init__(self, source):
        seen = in_child(_observe, source)
        if seen is None:
            raise ValueError("The script must run before variants can be made of it.")
        self.nodes = list(ast.walk(ast.parse(source)))
        self.seen = {node: seen[span(node)] for node in self.nodes if isinstance(node, ast.expr) and span(node) in seen}
        self.parent, self.scope, self.bindings = {}, {self.nodes[0]: None}, defaultdict(list)
        for node in self.nodes:
            for child in ast.iter_child_nodes(node):
                self.parent[child] = node
                self.scope[child] = node if isinstance(node, ast.FunctionDef) else self.scope[node]
            for name, value in self._bound(node):
                self.bindings[name].append(value)
        self.roles, self.rewards, self.advantages, self._upstream = {}, [], [], set()
        for node in filter(self._centres, self.seen):
            self._stop_at(node.left)
            self.rewards += self._definitions(node.left) or [node.left]
            self._forward(node)
        for node in self.advantages:
            self._back(node, "advantage")
        for node, facts in self.seen.items():
            # Scoring that also runs without gradients may be shared with the sampler, so it counts as the model.
            if facts.stage == "loss" and not facts.under_no_grad:
                self._back(node, "loss")

    def _bound(self, node):
        if isinstance(node, ast.Assign | ast.For | ast.comprehension):
            targets, value = (node.targets, node.value) if isinstance(node, ast.Assign) else ([node.target], node.iter)
            return [(label(part), value) for target in targets for part in getattr(target, "elts", [target])]
        if isinstance(node, ast.Dict):
            return [(k.value, v) for k, v in zip(node.keys, node.values, strict=True) if isinstance(k, ast.Constant)]
        return [(self.scope[node].name + "()", node.value)] if isinstance(node, ast.Return) and node.value else []

    def _definitions(self, node):
        """A variable's earlier values in its function; a key's, an attribute's or a function's anywhere."""
        values = self.bindings[label(node)] if label(node) else []
        if isinstance(node, ast.Name):
            earlier = [v for v in values if self.scope[v] is self.scope[node] and v.lineno <= node.lineno]
            return [v for v in earlier if node not in ast.walk(v)]
        return [] if isinstance(node, ast.Subscript) and label(node) == label(node.value) else values

    def _centres(self, node):
        facts = self.seen[node]
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub) and facts.floating and not facts.stage:
            return node.right in self.seen and self.seen[node.right].data and abs(facts.total) < 1e-5 * facts.mass
        return False

    def _stop_at(self, node):
        """Whatever the rewards are made from is the task's."""
        for value in {value for part in ast.walk(node) for value in self._definitions(part)} - self._upstream:
            self._upstream.add(value)
            self._stop_at(value)

    def _forward(self, node):
        while self.parent[node] in self.seen and not self.seen[self.parent[node]].stage:
            node = self.parent[node]
        if node not in self.advantages:
            self.advantages.append(node)
            for use in self.seen:
                if isinstance(use, ast.Name) and use.lineno > node.end_lineno and node in self._definitions(use):
                    self._forward(use)

    def _back(self, node, role):
        facts = self.seen.get(node)
        if node in self.roles or (node in self._upstream and node not in self.advantages):
            return
        if facts and (facts.stage == "model" or (call(node).name in DRAWS and not facts.stage)):
            return
        if facts and facts.binary and not facts.stage and (role != "advantage" or facts.ndim > 1):
            role = "mask"
        self.roles[node] = role
        operands = [getattr(node, field, None) for field in ("left", "right", "operand", "elt")]
        operands += [node.value] if isinstance(node, ast.Subscript) else getattr(node, "elts", [])
        if isinstance(node, ast.Call) and (role == "advantage" or label(node) not in self.bindings):
            operands += self._arithmetic_arguments(node)
        # Ids and group labels are the task's, and the loss's other inputs have their own roles.
        if (role == "advantage" and (not facts or facts.floating)) or (role == "mask" and facts and facts.binary):
            operands += self._definitions(node)
        for operand in filter(None, operands):
            self._back(operand, role)

    def _arithmetic_arguments(self, node):
        """A call on an object that is not a number may be the model, whose inputs are not the loss's."""
        found = call(node)
        if found.method and found.args[0] not in self.seen:
            return []
        return [arg for arg in found.args if arg in self.seen or isinstance(arg, ast.List | ast.GeneratorExp)]


survey = functools.lru_cache(maxsize=32)(Survey)
