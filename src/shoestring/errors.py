"""The failures that end in one message instead of a traceback."""

import importlib
import shlex
import sys
from pathlib import Path
from types import ModuleType


class ShoestringError(Exception):
    """The job could not be finished; the message says why."""

    exit_status = 1

    @staticmethod
    def with_status(message: str, exit_status: int) -> "ShoestringError":
        """Returns an error that exits with this status, such as one that another process has reported."""
        kind = UserError if exit_status == UserError.exit_status else ShoestringError
        error = kind(message)
        error.exit_status = exit_status
        return error


class UserError(ShoestringError):
    """A mistake in what was asked. The message names the place and the fix."""

    exit_status = 2


def import_extra(module: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it. Its package has the name of its top module."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        python = shlex.quote(Path(sys.executable).as_posix())
        raise UserError(f"This needs {package}. Install it with: {python} -m pip install {package}") from error
