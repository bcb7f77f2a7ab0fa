"""The state that the layers and blobs of one net share."""

import hashlib
from dataclasses import dataclass, field

from caffe_lite.config import Config
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.tensor import TensorScope


@dataclass(eq=False)
class Context(TensorScope):
    """A net's phase, settings, device and random state."""

    phase: int
    cfg: Config
    """The settings that layers read. The runtime only passes them on."""
    imports_user_code: bool = True
    """Whether users' Python layers are imported. Otherwise they become placeholders."""
    module_directories: list[str] = field(default_factory=list)
    """The directories that are searched for users' modules, after `sys.path`."""
    force_backward: bool = False
    seed: int = 0
    pass_index: int = -1
    """The index of the latest forward pass. With `seed`, it determines every random number."""
    pad_rows: bool = False
    """Whether tops with a data-dependent row count are padded to their capacity."""
    setup_blobs: dict[str, Blob] = field(default_factory=dict)
    """The blobs, by name, that users' layers were set up with. The net adopts them."""


def derive_rng_key(*parts: int | str) -> int:
    """Hash `parts` into a 64-bit random key, which is independent of all earlier random draws."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
