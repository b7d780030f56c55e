"""Starts the processes that are checked, and stops them."""
