"""The entry point. It reports a user error in one line, without a traceback."""

import atexit
import gc
import importlib.util
import logging
import os
import signal
import sys

import click

from gpiqa_ort.cli.commands import app
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.subprocesses import exit_on_termination
from gpiqa_ort.report.tables import escape_unprintable

# The dependencies that a minimal install may lack.
_OPTIONAL_PACKAGES = (
    "datasets",
    "huggingface_hub",
    "jinja2",
    "matplotlib",
    "openpyxl",
    "packaging",
    "pyarrow",
    "wheel",
)


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "warning: " * (record.levelno >= logging.WARNING) + escape_unprintable(
            record.getMessage()
        )


def main() -> None:
    # Shorten the start-up: numpy's BLAS is unused and its idle threads would spin, and imports
    # create few reference cycles for the garbage collector.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    exit_on_termination()
    # A terminal's encoding may lack some of the benchmark's scripts.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    logger = logging.getLogger("gpiqa_ort")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="gpiqa", standalone_mode=False))
    except click.Abort as error:  # click wraps both KeyboardInterrupt and EOFError
        if not isinstance(error.__cause__, KeyboardInterrupt):
            raise
        sys.exit(128 + signal.SIGINT)
    except click.ClickException as error:
        print(f"error: {escape_unprintable(error.format_message())} (see --help)", file=sys.stderr)
        sys.exit(2)
    except GpiqaError as error:
        sys.exit(f"error: {escape_unprintable(error)}")
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        cause = escape_unprintable(prefix + (error.strerror or str(error)))
        sys.exit(f"error: {cause}; fix that and run the same command again")
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _OPTIONAL_PACKAGES or importlib.util.find_spec(package):
            raise
        sys.exit(
            f"error: this command needs {package}, which is not installed; run `pip install "
            f"{package}`, or use a bundle made without --minimal"
        )
    except UnicodeEncodeError as error:
        excerpt = escape_unprintable(error.object[max(0, error.start - 60) : error.end + 20])
        sys.exit(f"error: {excerpt} is not valid {error.encoding.upper()}; rename or re-encode it")
    except MemoryError:
        sys.exit("error: out of memory; give a lower --memory and run the same command again")
