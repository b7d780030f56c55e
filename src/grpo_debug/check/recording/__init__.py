"""What was observed of a run, as plain data that can be stored and judged anywhere. It needs no torch."""
