"""Runs a model as a `Plan` says. Start with `engine.py`, then read `schedule.py`, `params.py` and `update.py`."""
