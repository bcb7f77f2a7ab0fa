"""pycaffe's process-wide device, precision and seed, for nets that are not passed any."""

from dataclasses import dataclass

from caffe_lite.backends import get_cpu_ops, get_gpu_ops
from caffe_lite.backends.device import PRECISIONS
from caffe_lite.backends.ops import Ops
from caffe_lite.errors import CaffeError


@dataclass
class ProcessDefaults:
    """The state that the module-level functions of `caffe_lite` set."""

    use_gpu: bool = False
    device_id: int = 0
    precision: str = "fp32"
    seed: int | None = None
    seed_version: int = 0
    """The number of `set_random_seed` calls, so that existing nets also notice a repeated seed."""
    user_modules: tuple[str, ...] = ()
    """The modules and packages for which the user's code replaces the built-in version."""
    is_pycaffe_script: bool = False
    """Whether nets share the process-wide `cfg` and users' exceptions propagate unchanged."""

    def get_ops(self) -> Ops:
        """Return the selected device."""
        return get_gpu_ops(self.device_id, self.precision) if self.use_gpu else get_cpu_ops()


process_defaults = ProcessDefaults()


def set_mode_cpu() -> None:
    """Run nets on the CPU, from their next pass on."""
    process_defaults.use_gpu = False


def set_mode_gpu() -> None:
    """Run nets on the GPU, from their next pass on, or raise a CaffeError if none is usable."""
    get_gpu_ops(process_defaults.device_id, process_defaults.precision)
    process_defaults.use_gpu = True


def set_device(device_id: int) -> None:
    """Select the GPU. In GPU mode, raise a CaffeError if it is not usable."""
    if process_defaults.use_gpu:
        get_gpu_ops(device_id, process_defaults.precision)
    process_defaults.device_id = device_id


def set_precision(precision: str) -> None:
    """Set the precision of a GPU's convolutions and matrix products. The CPU always uses fp32."""
    if precision not in PRECISIONS:
        raise CaffeError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if process_defaults.use_gpu:
        get_gpu_ops(process_defaults.device_id, precision)
    process_defaults.precision = precision


def set_random_seed(seed: int) -> None:
    """Seed all nets, new and existing, that were not passed a seed."""
    process_defaults.seed = int(seed)
    process_defaults.seed_version += 1
