"""The modes of the command line: each assembles a run and starts it."""
