"""A first run in about a minute. `vellmore.jsonl` is model-written, and its island is invented."""
