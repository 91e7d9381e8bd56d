"""What the process's variables ask for."""

import functools
import os
import warnings

from . import _native
from ._errors import SetupError


def apply_environment() -> None:
    """Set the variables of `./.env` that are not set already, once for each folder, and
    export spans if the variables ask for that."""
    _load_dotenv(os.getcwd())
    _export_spans()


@functools.cache
def _export_spans() -> None:
    try:
        _native.export_spans()
    except SetupError as error:
        # These variables are often set for other programs, so a fault in them stops no run.
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)


@functools.cache
def _load_dotenv(folder: str) -> None:
    for name, value in _native.read_dotenv().items():
        os.environ.setdefault(name, value)
