"""Imported first, since another TorchRL may lack what the other modules import."""

from importlib import metadata

from ..common import require_version


def _installed() -> str:
    try:  # Some releases have "0.0.0+unknown" as their `__version__`.
        return metadata.version("torchrl")
    except metadata.PackageNotFoundError:  # A nightly build has another name.
        import torchrl

        return str(torchrl.__version__)


require_version("torchrl", _installed(), "0.15", "0.16")
