"""The debugging round: deals a trainer with implanted bugs, and grades the fixes by behaviour."""
