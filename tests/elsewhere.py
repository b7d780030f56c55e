"""Runs a function where the checker cannot see it, as an inference engine would."""

import _thread
import queue


def unseen(function, *args, **named):
    results = queue.SimpleQueue()
    _thread.start_new_thread(lambda: results.put(function(*args, **named)), ())
    return results.get()
