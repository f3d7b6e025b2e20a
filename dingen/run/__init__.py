"""The run folder: checkpoints, metrics, loggers, results and export."""
