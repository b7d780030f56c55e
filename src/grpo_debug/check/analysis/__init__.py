"""Turns the tape into plain facts, mostly by replaying slices of it with probe inputs."""
