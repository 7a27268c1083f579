"""The options of every command, defined once for Python and for the command line.

A group of options is a TypedDict whose fields are annotated with an `Option`. These modules import
no third-party package, because `gpiqa --help` loads them.
"""
