"""Making a model write text."""
