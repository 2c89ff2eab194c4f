"""Refusing a framework whose version an adapter was not made for, before that fails obscurely."""

import re

from ..errors import UnsupportedError


def require_version(package: str, installed: str, least: str, below: str) -> None:
    """`package` is the name that pip knows, and `installed` its module's `__version__`."""
    if not _numbers(least) <= _numbers(installed) < _numbers(below):
        raise UnsupportedError(
            f"this adapter needs {package} from {least} to below {below}, and {installed} is "
            f'installed; run pip install "{package}>={least},<{below}"'
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
