"""Records what a script does, from inside its process, without changing its results."""
