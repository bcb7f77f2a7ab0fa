"""The NumPy arrays that `Blob.data` and `Blob.diff` return.

As in pycaffe, a user may keep such an array, and read or write it between passes. No write can be
observed, so a tensor counts as modified for as long as any view of it is alive.
"""

import numpy as np

from caffe_lite.runtime.tensor import Tensor, TensorScope


class _ViewBase:
    """The `base` of a user's array. It lives exactly as long as the array or any slice of it."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__


def get_host_view(tensor: Tensor) -> np.ndarray:
    """Return the tensor's valid rows as a writable array in Caffe's order."""
    base = _ViewBase(tensor.read_host())
    tensor.scope.host_views[tensor].add(base)
    tensor.mark_host_modified()
    return np.asarray(base)


def renew_host_views(tensor: Tensor) -> None:
    """Update the tensor's live views, before user code runs that may read or write them."""
    if tensor.scope.host_views.get(tensor):
        tensor.read_host()
        tensor.mark_host_modified()


def sync_views_before_pass(scope: TensorScope) -> None:
    """Make the next CPU pass read the edits made through views, and forget the dead views."""
    for tensor, views in list(scope.host_views.items()):
        if tensor.is_host_current and tensor.ops.on_host:
            tensor.mark_host_modified()
        if not views:
            scope.host_views.pop(tensor, None)


def sync_views_after_pass(scope: TensorScope) -> None:
    """Copy the results of a CPU pass into the live views. On a GPU, views go stale, as in Caffe."""
    for tensor, views in scope.host_views.items():
        if views and tensor.ops.on_host:
            tensor.read_host()
