"""What to say when an optional dependency is not installed."""


def missing(needed_for: str, extra: str) -> str:
    return f"{needed_for} needs the `{extra}` extra. Add it to this installation: pip install 'grpo-debug[{extra}]'"
