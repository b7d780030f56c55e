"""From a recording to a report. It needs no torch, and no file of the script's."""
