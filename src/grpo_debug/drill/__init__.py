"""The debugging round: deals a trainer with implanted bugs, and grades the fixes by behaviour."""

RECORD = ".drill.json"  # the file that makes a folder a drill
DEFAULT_TIMEOUT = 30.0
