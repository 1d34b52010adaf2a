"""One module a command: the only wiring between the layers below."""
