"""Hugging Face models: finding them, loading them and turning them into a `LayeredModel`."""
