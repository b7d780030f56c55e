"""The one error that a drill raises on purpose."""


class DrillError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""
