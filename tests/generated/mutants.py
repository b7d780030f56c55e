"""One small edit to a script's advantage, mask or loss code. Whether it matters is for the gradient to say."""

import ast
import copy
import itertools
from collections import defaultdict

from .survey import survey
from .syntax import Variant, call, in_turns, named, splice, text

OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.Mult: "/", ast.Div: "*"}
WORDS = {"-": "plus to minus", "+": "minus to plus", "/": "times to over", "*": "over to times"}
COMPARISONS = {ast.LtE: "<", ast.Lt: "<=", ast.GtE: ">", ast.Gt: ">=", ast.Eq: "!=", ast.NotEq: "=="}
RENAMES = {
    **{"min": "max", "minimum": "maximum", "amin": "amax", "max": "min", "maximum": "minimum", "amax": "amin"},
    **{"mean": "sum amax median", "fmean": "median", "sum": "mean amax", "std": "var mean", "var": "std"},
    **{"std_mean": "var_mean", "rsqrt": "sqrt reciprocal", "exp": "expm1 sigmoid", "square": "abs"},
}
DROPPED = set("exp log abs square sqrt rsqrt detach neg clamp clip clamp_min min max minimum maximum".split())
HAS_AXIS = set("mean sum std var std_mean amin amax cumsum unsqueeze".split())
# Each is (name, template). The tables go by what the value is, so that few candidates crash.
NUMBER = [("negate", "-{}"), ("add abs", "abs({})"), ("add square", "{} ** 2"), ("add one", "{} + 1")]
FLOAT = [("clamp at 0", "max({}, 0.0)"), ("cap at 0", "min({}, 0.0)"), ("take sign", "({0} > 0) - 1.0 * ({0} < 0)")]
TENSOR = [("add exp", "{}.exp()"), ("clamp at 0", "{}.clamp(min=0)"), ("cap at 0", "{}.clamp(max=0)")]
ROWS = [("flip rows", "{}.flip(0)"), ("roll rows", "{}.roll(1, 0)"), ("sort rows", "{}.sort(0).values")]
COLUMNS = [("flip columns", "{}.flip(-1)"), ("roll columns", "{}.roll(1, -1)")]
MASK = [
    ("zero first column", "{}.index_fill(-1, torch.tensor(0), 0)"),
    ("zero last column", "{}.index_fill(-1, torch.tensor(-1), 0)"),
    ("fill mask", "torch.ones_like({})"),
]


def mutants(source, seed=0):
    """Every candidate, lazily, in an order fixed by the source and the seed."""
    found, kinds, known = survey(source), defaultdict(list), {ast.dump(ast.parse(source))}
    for node, role in found.roles.items():
        facts = found.seen.get(node)
        if facts and facts.data:
            for name, new in itertools.chain(_edits(node, found.seen), _wraps(node, facts, role)):
                kinds[f"{role}: {name}"].append((node, new))
    for kind, (node, new) in in_turns(kinds, source, seed):
        mutated = splice(source, {node: new})
        if (tree := ast.dump(ast.parse(mutated))) not in known:
            known.add(tree)
            yield Variant(named(kind, node), mutated, node.lineno)


def _wraps(node, facts, role):
    """Edits that put an operation around a value."""
    templates = []
    if facts.floating and role != "mask":
        templates += NUMBER + (TENSOR if facts.tensor else FLOAT if facts.ndim == 0 else [])
        templates += [("add detach", "{}.detach()")] if facts.stage else []
    if facts.tensor and (facts.floating or facts.binary):
        templates += ROWS * (facts.ndim > 0) + COLUMNS * (facts.ndim > 1) + MASK * (facts.binary and role == "mask")
    return [(name, template.format(text(node))) for name, template in templates]


def _edits(node, seen):
    """Edits to the operation itself."""

    def is_data(operand):
        return operand in seen and seen[operand].data

    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        left, right, other = text(node.left), text(node.right), OPERATORS[type(node.op)]
        # A constant factor is a coefficient: dropping or inverting it gives another correct run.
        if other in "+-" or (is_data(node.left) and is_data(node.right)):
            yield WORDS[other], f"{left} {other} {right}"
            for kept, side in ((node.left, "right"), (node.right, "left")):
                if is_data(kept):
                    yield f"drop {side} {'term' if other in '+-' else 'factor'}", text(kept)
        if isinstance(node.op, ast.Div) and is_data(node.right):
            yield "square divisor", f"{left} / {right} ** 2"
            yield "root of divisor", f"{left} / {right} ** 0.5"
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
        yield "drop power", text(node.left)
    elif isinstance(node, ast.UnaryOp):
        yield "drop neg", text(node.operand)
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in COMPARISONS:
        yield "swap comparison", f"{text(node.left)} {COMPARISONS[type(node.ops[0])]} {text(node.comparators[0])}"
    elif isinstance(node, ast.Subscript):
        for step, way in ((1, "on"), (-1, "back")):
            edited = copy.deepcopy(node)
            for part in ast.walk(edited.slice):
                if isinstance(part, ast.Slice) and (part.lower or part.upper):
                    # Both ends move, since a slice of another length only crashes.
                    for end in filter(lambda end, part=part: getattr(part, end), ("lower", "upper")):
                        setattr(part, end, ast.BinOp(getattr(part, end), ast.Add(), ast.Constant(step)))
            if text(edited) != text(node):
                yield f"shift slice {way}", text(edited)
    elif isinstance(node, ast.Call):
        yield from _call_edits(node)


def _call_edits(node):
    name, args, method = call(node)
    builtin = isinstance(node.func, ast.Name)
    for other in [] if builtin and name == "sum" else RENAMES.get(name, "").split():  # Python has no `mean`
        edited = copy.deepcopy(node)
        setattr(edited.func, "id" if builtin else "attr", other)
        pair = other == "median" and (len(args) > 1 or node.keywords)  # torch adds the indices when given an axis
        yield f"{name} to {other}", text(edited) + ".values" * bool(pair)
    if name in DROPPED and args:
        yield f"drop {name}", text(args[0])
        if name.startswith(("min", "max")) and len(args) == 2:
            yield f"drop {name} for its second argument", text(args[1])
    if name == "std":
        yield "std to its root", f"{text(node)} ** 0.5"
    if name in HAS_AXIS:
        edited = copy.deepcopy(node)
        axes = [k.value for k in edited.keywords if k.arg in ("dim", "axis")] + edited.args[1 - method :][:1]
        if axes and isinstance(axis := getattr(axes[0], "operand", axes[0]), ast.Constant):
            axis.value = int(not axis.value)
            yield "change axis", text(edited)
            yield "drop axis", f"{text(args[0])}.{name}()"
