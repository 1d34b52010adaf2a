"""A run from start to finish: the wiring of data, model, plan, loop, checkpoints and reports."""
