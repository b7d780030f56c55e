"""Reads a run's metrics, and names the symptoms in them. It needs no torch."""


class LogError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""
