"""The loop, the learner, and the use of the hardware."""
