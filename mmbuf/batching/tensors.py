"""Handing batches over as torch tensors. Torch is imported only if that is asked for."""

from typing import Any

from ..errors import ArgumentError, SchemaError
from ..fields import dtypes, trees
from ..fields.values import Array, to_tensor


class Device:
    """A torch device, and a batch's two steps to it.

    Device memory belongs to the CUDA stream that allocated it, and MPS allows one thread. So only
    the thread that will use a batch may move it.
    """

    def __init__(self, device: Any) -> None:
        try:
            import torch

            self._torch, self._device = torch, torch.empty(0, device=device).device
        except (ImportError, RuntimeError, TypeError, AssertionError) as error:
            raise ArgumentError(f"device={device!r} cannot be used: {error}") from error

    def staged(self, batch: Any) -> Any:
        """Tensors in main memory, pinned for CUDA. For any thread."""
        tensors = trees.transform(batch, _field_tensor)
        if self._device.type != "cuda":
            return tensors
        with self._torch.cuda.device(self._device):  # or a new thread would wake GPU 0
            return trees.transform(tensors, lambda _, tensor: tensor.pin_memory())

    def moved(self, batch: Any) -> Any:
        return trees.transform(batch, lambda _, tensor: tensor.to(self._device))


def _field_tensor(keys: trees.Keys, array: Array) -> Any:
    try:
        return to_tensor(array)
    except (TypeError, AttributeError):  # The second is for an 8-bit float.
        raise SchemaError(
            f"field {trees.path_of(keys)!r} is {dtypes.name(array.dtype)}, which torch lacks; "
            "leave it out with fields="
        ) from None
