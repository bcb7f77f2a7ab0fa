"""The real cuDNN, planning for an H100, with only the execution of a plan replaced.

The result is computed from the graph as cuDNN itself describes it, and from the raw addresses.
"""

import functools
import itertools
import json
from types import SimpleNamespace

import numpy as np
from ml_dtypes import bfloat16

from support import fake_driver as driver

H100 = {
    "deviceVer": 900,
    "multiProcessorCount": 132,
    "warpSize": 32,
    "maxSharedMemoryPerBlock": 48 << 10,
    "maxSharedMemoryPerBlockOptin": 227 << 10,
    "reservedSharedMemoryPerBlock": 1024,
    "maxRegistersPerSM": 1 << 16,
    "maxCtasPerSM": 32,
    "maxThreadsPerBlock": 1024,
    "maxBlockSize": [1024, 1024, 64],
    "maxThreadsPerSM": 2048,
    "regsPerBlock": 1 << 16,
    "totalGlobalMem": 85_029_158_912,
    "smClockRateKHz": 1_980_000,
    "l2CacheSize": 50 << 20,
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "memClockRateKHz": 2_619_000,
    "memoryBusWidth": 5120,
    "oversizedSharedMemoryPerBlock": 0,
    "smCountOrigin": 0,
    "supportCoopLaunch": 1,
    "pciDeviceId": 0,
    "isTccDriver": 0,
    "cudaDeviceId": 0,
    "driverVer": 13000,
    "deviceName": "NVIDIA H100 80GB HBM3",
}
_TYPES = {"FLOAT": np.float32, "BFLOAT16": bfloat16}
_streams = {}
_handles = itertools.count(1)


def _compute_convolution(node, x, w, y):
    """Add the result to the zeroed array that the node writes. All arrays are NCHW."""
    assert node["math_mode"] == "CROSS_CORRELATION"
    assert node["pre_padding"] == node["post_padding"]
    groups = x.shape[1] // w.shape[1]
    pads = node["pre_padding"]
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads, pads)])
    grouped = padded.reshape(len(x), groups, -1, *padded.shape[2:])
    outputs = y.reshape(len(y), groups, y.shape[1] // groups, -1)
    filters = w.reshape(groups, -1, *w.shape[1:])
    for tap in itertools.product(*map(range, w.shape[2:])):
        spans = zip(tap, node["dilation"], node["stride"], y.shape[2:])
        window = grouped[(..., *(slice(t * d, t * d + n * s - s + 1, s) for t, d, s, n in spans))]
        weights = filters[(..., *tap)]
        if node["tag"] == "CONV_DGRAD":
            window += (weights.mT.copy() @ outputs).reshape(window.shape)
        elif node["tag"] == "CONV_WGRAD":
            weights += (outputs @ window.reshape(*window.shape[:3], -1).mT).sum(0)
        else:
            outputs += weights.copy() @ window.reshape(*window.shape[:3], -1)
    x[...] = padded[..., pads[0] :, pads[1] :][..., : x.shape[2], : x.shape[3]]


def _compute_graph(description, views):
    values = {}
    for node in description["nodes"]:
        ((name, uid),) = node["outputs"].items()
        arrays = {
            role: values[input_uid]
            if input_uid in values
            else views[input_uid].astype(np.float32, order="C")
            for role, input_uid in node["inputs"].items()
        }
        arrays[name] = np.zeros(description["tensors"][str(uid)]["dim"], np.float32)
        if node["tag"] != "POINTWISE":
            by_letter = {role[-1]: array for role, array in arrays.items()}
            _compute_convolution(node, *(by_letter[letter] for letter in "XWY"))
        elif node["mode"] == "ADD":
            arrays[name] = arrays["IN_0"] + arrays["IN_1"]
        else:
            assert node["mode"] == "RELU_FWD"
            arrays[name] = np.fmax(arrays["IN_0"], 0)  # An engine need not propagate NaN.
        values[uid] = arrays[name]
    views[uid][...] = values[uid]


class _Graph:
    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        return getattr(self._real, name)

    @functools.cached_property
    def _description(self):
        return json.loads(repr(self._real))

    def execute_plan_at_index(self, tensor_to_device_buffer, workspace, index, handle):
        pointers = dict(tensor_to_device_buffer)
        description = self._description
        tensors = {t["uid"]: t for t in description["tensors"].values() if not t["is_virtual"]}
        assert tensors.keys() == pointers.keys()
        assert all(
            type(address) is int and address % 16 == 0
            for address in (*pointers.values(), workspace)
        )
        byte_count = self._real.get_workspace_size_plan_at_index(index)  # Raises unless built.
        driver.view_checked_memory(workspace, [byte_count], np.uint8, [1])
        views = {
            uid: driver.view_checked_memory(
                pointers[uid], t["dim"], _TYPES[t["data_type"]], t["stride"]
            )
            for uid, t in tensors.items()
        }

        def run():
            with np.errstate(all="ignore"):
                _compute_graph(description, views)

        driver.submit("cuDNN", run, [*pointers.values(), workspace], _streams[handle])


def load(load_real):
    real = load_real()
    version = 10 * driver.state.capability
    device_properties = real.create_device_properties(
        json.dumps(H100 | {"deviceVer": 10 * version})
    )

    def pygraph(handle, **options):
        return _Graph(
            real.pygraph(device_property=device_properties, sm_version=version, **options)
        )

    return SimpleNamespace(
        **vars(real)
        | {
            "pygraph": pygraph,
            "create_handle": lambda: next(_handles),
            "set_stream": lambda handle, stream: _streams.update({handle: stream}),
        }
    )
