"""Rewards with TRL's signature. `answer` is a column of the data."""

import re


def correct(completions, answer, **_):
    """The reply is the right number, and nothing else."""
    return [
        float(reply[0]["content"].strip(" .\n") == str(total)) for reply, total in zip(completions, answer, strict=True)
    ]


def brief(completions, **_):
    """Partial credit, since at first hardly any reply is correct, and a group of zeros teaches nothing."""
    texts = [reply[0]["content"].strip() for reply in completions]
    return [bool(re.match(r"\d", text)) / 2 + 1 / max(len(text), 2) for text in texts]
