"""Spares each process that the tests start about a second, in which Python would sift torch's objects."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
