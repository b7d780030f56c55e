"""Finds what to pass for a function's parameters, by their names. The report says what was guessed."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from grpo_debug.check.adapters.subject import UnusableError
from grpo_debug.check.request import RefusalError

_SCORES = r"(log_?p(rob)?(abilit(y|ies))?s?|lps?)"
_MASK = r"(?!.*(pad|ignore|prompt))(\w+_)?masks?"
# In order: the first that fits a parameter's name gives its value.
_OF_A_LOSS = {
    "old_logp": rf"(old|sampl(ed|er|ing)|behaviou?r).*{_SCORES}|{_SCORES}.*_old",
    "ref_logp": rf"ref.*{_SCORES}|{_SCORES}.*_ref(erence)?",
    "logp": rf".*{_SCORES}(_(new|current|policy))?",
    "advantages": r"(\w+_)?adv(antage)?s?",
    "mask": _MASK,
}
_OF_ADVANTAGES = {
    "mask": _MASK,
    "token_rewards": r"token_(level_)?(rewards|scores)",
    "rewards": r"(\w+_)?(rewards?|returns|scores)|r",
    "group_size": r"group_size|num_generations|g|k|n_samples|num_samples|samples_per_prompt",
    "group_ids": r"index|(group|prompt)_(ids?|index)",
}
_NUMBERS = {
    r"(clip_?(eps(ilon)?|range|ratio|param)?|eps(ilon)?(_clip)?)(_(low|high))?": 0.2,
    r"beta|kl_\w*(coeff?|weight|beta)": 0.04,
}
_CONFIG = r"(\w+_)?(config|cfg|conf|args|settings|options|opts|hparams|params)"


def pair(text: str) -> tuple[str, Any]:
    key, equals, value = text.lstrip("-").partition("=")
    if not equals:
        raise RefusalError(f"A function's arguments are given as NAME=VALUE, and {text!r} is not.")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, value


def _usual(name: str) -> float | None:
    return next((value for form, value in _NUMBERS.items() if re.fullmatch(form, name.lower())), None)


class Config:
    """Stands in for a config object or dict: it has what was given, and the usual clip and KL coefficient."""

    def __init__(self, name: str, given: Mapping[str, Any], usual: Callable[[str], Any]) -> None:
        self._name, self._read, self._usual = name, dict(given), usual

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self._read and self._usual(key) is not None and default is None:
            self._read[key] = self._usual(key)
        return self._read.get(key, default)

    def __getitem__(self, key: str) -> Any:
        if self.get(key) is None and key not in self._read:
            raise MissingSettingError(
                f"it reads `{key}` from its {self._name}. Give it after `--`, as {self._name}.{key}=VALUE."
            )
        return self._read[key]

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        return self[key]

    def __repr__(self) -> str:
        return f"<{', '.join(f'{key}={value!r}' for key, value in self._read.items())}>"


class MissingSettingError(UnusableError, AttributeError):
    """An AttributeError too, so that `getattr` with a default works."""


def _parameters(function: Any) -> list[inspect.Parameter]:
    found = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function, eval_str=False)
    return [p for p in found.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def required(function: Any) -> list[str]:
    try:
        return [parameter.name for parameter in _parameters(function) if parameter.default is parameter.empty]
    except (TypeError, ValueError):
        return []


def roles(function: Any, given: Mapping[str, Any]) -> dict[str, str]:
    """The part of our batch for each parameter that names one. A log-prob among them makes it a loss."""
    for forms in (_OF_A_LOSS, _OF_ADVANTAGES):
        found: dict[str, str] = {}
        for parameter in _parameters(function):
            role = next((role for role, form in forms.items() if re.fullmatch(form, parameter.name.lower())), None)
            if (
                role
                and role not in found.values()
                and parameter.name not in given
                and type(parameter.default) is not bool
            ):
                found[parameter.name] = role
        if "logp" in found.values():
            break
    return found


def others(
    function: Any, name: str, taken: Mapping[str, str], given: Mapping[str, Any], is_loss: bool
) -> dict[str, Any]:
    """Values for the parameters that are not `taken`: those given, the usual ones, and a stand-in for a config."""
    parameters, usual = _parameters(function), _usual if is_loss else {"group_size": 8, "num_generations": 8}.get
    configs = [p for p in parameters if re.fullmatch(_CONFIG, p.name.lower()) and p.name not in given]
    own = {parameter.name for parameter in parameters}
    fixed = {key: value for key, value in given.items() if key in own or not configs}
    settings = {key.rpartition(".")[2]: value for key, value in given.items() if key not in fixed}
    for parameter in configs:
        if settings or parameter.default is parameter.empty:
            fixed[parameter.name] = _config(parameter, settings, usual, function)
    missing = [p.name for p in parameters if p.name not in {*taken, *fixed} and p.default is p.empty]
    fixed |= {key: usual(key) for key in missing if usual(key) is not None}
    if unknown := [key for key in missing if key not in fixed]:
        raise refusal(name, f"what to pass as {', '.join(unknown)}")
    return fixed


def _config(
    parameter: inspect.Parameter, settings: Mapping[str, Any], usual: Callable[[str], Any], function: Any
) -> Any:
    """The function's own class of config, if it names one that has defaults."""
    scope = getattr(getattr(function, "forward", function), "__globals__", {})
    kind: Any = scope.get(parameter.annotation) if isinstance(parameter.annotation, str) else parameter.annotation
    if (
        hasattr(kind, "__dataclass_fields__")
        and set(required(kind)) <= settings.keys() <= kind.__dataclass_fields__.keys()
    ):
        return kind(**settings)
    return Config(parameter.name, settings, usual)


def refusal(name: str, problem: str) -> RefusalError:
    return RefusalError(
        f"The signature of {name} does not tell {problem}. Give plain values after `--`, as NAME=VALUE; or write "
        "an adapter in Python: grpo_debug.check_loss(lambda b: loss(b.logp, b.old_logp, b.advantages, b.mask))"
    )


def resolve(scope: Mapping[str, Any], name: str, given: dict[str, Any]) -> Any:
    """A function, a module or `Class.method`. A class is built with those of `given` that it asks for."""
    first, _, method = name.partition(".")
    found = scope.get(first)
    if inspect.isclass(found) and not isinstance(
        inspect.getattr_static(found, method, None), (staticmethod, classmethod)
    ):
        wanted = {parameter.name for parameter in _parameters(found)}
        takes_config = any(re.fullmatch(_CONFIG, key.lower()) for key in wanted)
        own = {key: given.pop(key) for key in list(given) if key in wanted or (takes_config and "." in key)}
        built = others(found, first, {}, own, True)
        try:
            found = found(**built)
        except Exception as error:
            raise refusal(first, f"how to build it ({error})") from None
    found = getattr(found, method, None) if method else found
    if not callable(found):
        raise RefusalError(f"The file has no function {name}. Name one at its top level, or a method as Class.method.")
    return found
