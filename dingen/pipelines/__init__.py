"""The loop, the learner, batch sources, hooks, and a thin entry for each mode."""
