"""The `gpiqa` command line: it parses arguments, calls a workflow and prints the result."""
