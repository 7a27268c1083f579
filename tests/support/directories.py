"""Directory listings, and private mount namespaces."""

import os

from tests.support.environment import require_program


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def build_mount_command(script):
    """Return a command that runs the shell `script` in a private mount namespace."""
    options = ["--mount"] + ["--map-root-user"] * bool(os.geteuid())
    return [require_program("unshare"), *options, "sh", "-c", script, "sh"]
