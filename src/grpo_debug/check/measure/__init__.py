"""From the tape to a recording: structure, replay and probes. It runs beside the script, whose callables it needs."""
