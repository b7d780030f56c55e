"""Find the silent bugs in GRPO training code."""

__version__ = "0.1.0"
