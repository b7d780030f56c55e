"""From a recording to joins, groups and the audit. It needs no torch."""
