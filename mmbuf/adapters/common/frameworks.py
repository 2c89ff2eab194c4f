"""Refusing a framework that is missing, or of another version, before that fails obscurely."""

import importlib
import re
from contextlib import suppress
from importlib import metadata
from types import ModuleType

from ...errors import UnsupportedError


def import_framework(
    module: str, least: str, below: str, *, package: str | None = None
) -> ModuleType:
    """Call it before any other import from `module`. `package` is pip's name, if that differs."""
    package = package or module
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        why = f"this adapter needs {package}; {_remedy(package, least, below)}"
        raise ModuleNotFoundError(why, name=module) from None
    installed = str(imported.__version__)
    if installed.startswith("0.0.0"):  # as in some releases of TorchRL
        with suppress(metadata.PackageNotFoundError):  # A nightly build has another name.
            installed = metadata.version(package)
    require_version(package, installed, least, below)
    return imported


def require_version(package: str, installed: str, least: str, below: str) -> None:
    if not _numbers(least) <= _numbers(installed) < _numbers(below):
        raise UnsupportedError(
            f"this adapter needs {package} from {least} to below {below}, and {installed} is "
            f"installed; {_remedy(package, least, below)}"
        )


def _remedy(package: str, least: str, below: str) -> str:
    return f'run pip install "{package}>={least},<{below}"'


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
