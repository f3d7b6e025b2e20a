"""Spares each process that the tests start most of a second, in which Python would sift torch's objects."""

import atexit
import gc

atexit.register(gc.freeze)
