"""Handing batches over as torch tensors. Torch is imported only if that is asked for."""

from collections.abc import Callable
from typing import Any

from . import dtypes, trees
from .errors import ArgumentError, SchemaError
from .values import Array


def tensor_maker(device: Any) -> Callable[[Any], Any]:
    """A function from a batch of arrays to the same of tensors on `device`."""
    try:
        import torch

        device = torch.empty(0, device=device).device
    except (ImportError, RuntimeError, TypeError, AssertionError) as error:
        raise ArgumentError(f"device={device!r} cannot be used: {error}") from error

    def convert(keys: trees.Keys, array: Array) -> Any:
        name = dtypes.name(array.dtype)
        try:
            if dtypes.is_small_float(name):
                tensor = torch.from_numpy(array.view(f"i{array.itemsize}"))
                tensor = tensor.view(getattr(torch, name))
            else:
                tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
        except (TypeError, AttributeError):
            raise SchemaError(
                f"field {trees.path_of(keys)!r} is {name}, which torch lacks; "
                "leave it out with fields="
            ) from None
        # The copy blocks this background thread, so the tensor is ready on any CUDA stream.
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device)

    return lambda batch: trees.transform(batch, convert)
