"""One module a command: its public function, and how the command line prints the result."""
