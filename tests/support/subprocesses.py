"""A replacement for `run_in_subprocess` that saves the interpreter's start-up time."""

import importlib
import logging


def run_in_process(function, *arguments, **options):
    module_name, _, function_name = function.partition(":")
    try:
        return getattr(importlib.import_module(module_name), function_name)(*arguments, **options)
    finally:
        logging.disable(logging.NOTSET)  # the exporter disables warnings for its whole process
