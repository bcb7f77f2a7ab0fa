"""Convolutions through cuDNN's precompiled engines."""

import math
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from caffe_lite.backends.cuda.device import CudaDevice
from caffe_lite.backends.device import FLOAT32, Array, Shape
from caffe_lite.backends.ops.convolution import Window

MAX_CACHED_PLANS = 4096
_TIMED_PLAN_COUNT = 6
"""This many of the heuristic's first choices are timed."""
_TIMED_ENGINE_COUNT = 3
"""The first choice for each of this many engines is timed too."""
_RETUNE_RATIO = 2
"""A timed engine is reused for inputs up to this many times larger or smaller."""
_X_UID, _W_UID, _Y_UID, _BIAS_UID = range(1, 5)

Direction = Literal["forward", "backward_data", "backward_filter"]
"""These write y, x and w respectively, and read the other two."""
EngineConfig = tuple[int, Any]
"""An engine's index and its knobs."""


class ConvolutionKey(NamedTuple):
    """Everything that a plan depends on. The shapes are channels-last."""

    direction: Direction
    window: Window
    is_float32: bool
    has_bias: bool
    has_relu: bool
    w_shape: Shape
    x_shape: Shape
    y_shape: Shape

    @property
    def layer_key(self) -> "ConvolutionKey":
        """The part that stays the same from one image size to another."""
        return self._replace(x_shape=self.x_shape[3:], y_shape=())


class _Plan(NamedTuple):
    graph: Any
    plan_index: int
    engine_config: EngineConfig


class Cudnn:
    """A cuDNN handle, with a cache of autotuned convolution plans."""

    def __init__(self, library: Any, device: CudaDevice) -> None:
        self._cudnn = library
        self._device = device
        self._handle = library.create_handle()
        self._unsupported_errors = (library.cudnnGraphNotSupportedError, RuntimeError)
        self.version = f"{library.backend_version_string()}, frontend {library.__version__}"
        self.plans: OrderedDict[ConvolutionKey, _Plan | None] = OrderedDict()
        self._fastest_engines: dict[ConvolutionKey, dict[int, EngineConfig]] = {}
        """For each layer_key, the fastest engine at each input size that was timed."""

    def run_convolution(
        self,
        direction: Direction,
        window: Window,
        x: Array,
        w: Array,
        y: Array,
        bias: Array | None = None,
        has_relu: bool = False,
    ) -> bool:
        """Run a convolution or one of its gradients, on arrays of one dtype.

        Args:
            direction: Selects the array that is written.
            window: The kernel's geometry.
            x: (N, H, W, C), the input or its gradient.
            w: (K, kernel_h * kernel_w, C / groups), the filters or their gradient.
            y: (N, OH, OW, K), the output or its gradient.
            bias: (K,), added in the forward direction.
            has_relu: Apply ReLU in the forward direction.

        Returns:
            False, with nothing written, if cuDNN has no plan for the convolution.
        """
        key = ConvolutionKey(
            direction,
            window,
            is_float32=y.dtype == FLOAT32,
            has_bias=bias is not None,
            has_relu=has_relu,
            w_shape=(len(w), window.kernel_h, window.kernel_w, w.shape[2]),
            x_shape=x.shape,
            y_shape=y.shape,
        )
        arrays = {_X_UID: x, _W_UID: w, _Y_UID: y, _BIAS_UID: bias}
        pointers = {uid: array.data.ptr for uid, array in arrays.items() if array is not None}
        if key not in self.plans:
            self._device.require_not_capturing()
            self.plans[key] = self._choose_plan(key, pointers)
            if len(self.plans) > MAX_CACHED_PLANS:
                self.plans.popitem(last=False)
        self.plans.move_to_end(key)
        plan = self.plans[key]
        if plan is None:
            return False
        self._execute_plan(plan, pointers)
        return True

    def list_candidates(self, key: ConvolutionKey) -> list[_Plan]:
        """Return the plans that are worth timing, in the heuristic's order."""
        # The short list of mode A may hold only engines that fp32 excludes.
        modes = self._cudnn.heur_mode
        return self._query_heuristic(key, modes.A) or self._query_heuristic(key, modes.FALLBACK)

    def _execute_plan(self, plan: _Plan, pointers: dict[int, int]) -> None:
        self._device.retain_for_graph(plan)
        self._cudnn.set_stream(self._handle, self._device.stream_pointer)
        workspace = self._device.get_library_workspace().data.ptr
        plan.graph.execute_plan_at_index(pointers, workspace, plan.plan_index, handle=self._handle)

    def _choose_plan(self, key: ConvolutionKey, pointers: dict[int, int]) -> _Plan | None:
        input_size = math.prod(key.x_shape)
        engines_by_size = self._fastest_engines.setdefault(key.layer_key, {})
        for timed_size, engine_config in engines_by_size.items():
            if input_size / _RETUNE_RATIO < timed_size < input_size * _RETUNE_RATIO:
                return self._plan_with_engine(key, engine_config)
        plan = self._find_fastest_plan(key, pointers)
        if plan:
            engines_by_size[input_size] = plan.engine_config
        return plan

    def _plan_with_engine(self, key: ConvolutionKey, engine_config: EngineConfig) -> _Plan | None:
        # Requesting an engine directly takes a tenth of the heuristic's time.
        with suppress(*self._unsupported_errors):
            graph = self._build_graph(key)
            graph.create_execution_plan(*engine_config)
            self._exclude_engines(graph)
            if plan := self._build_plan(graph, 0):
                return plan
        # Older engines are available only through the heuristic.
        return min(
            self.list_candidates(key),
            key=lambda plan: (
                plan.engine_config != engine_config,
                plan.engine_config[0] != engine_config[0],
            ),
            default=None,
        )

    def _find_fastest_plan(self, key: ConvolutionKey, pointers: dict[int, int]) -> _Plan | None:
        plans = self.list_candidates(key)
        if not plans:
            return None
        steps = [partial(self._execute_plan, plan, pointers) for plan in plans]
        for step in steps:
            step()  # The first run loads the kernel.
        seconds = self._device.time_steps(steps)
        return plans[seconds.index(min(seconds))]

    def _query_heuristic(self, key: ConvolutionKey, mode: Any) -> list[_Plan]:
        try:
            graph = self._build_graph(key)
            graph.create_execution_plans([mode])
            self._exclude_engines(graph)
        except self._unsupported_errors:
            return []
        plans: list[_Plan] = []
        engine_indices: set[int] = set()
        for plan_index in range(graph.get_execution_plan_count()):
            engine_index, _ = graph.get_engine_and_knobs_at_index(plan_index)
            if engine_index in engine_indices:
                is_candidate = len(plans) < _TIMED_PLAN_COUNT
            else:
                is_candidate = len(engine_indices) < _TIMED_ENGINE_COUNT
            if is_candidate and (plan := self._build_plan(graph, plan_index)):
                plans.append(plan)
                engine_indices.add(engine_index)
        return plans

    def _exclude_engines(self, graph: Any) -> None:
        """Deselect engines that are nondeterministic, imprecise or compiled at run time."""
        notes = self._cudnn.numerical_note
        excluded_notes = [notes.NONDETERMINISTIC, notes.REDUCED_PRECISION_REDUCTION]
        if self._device.precision == "fp32":
            excluded_notes += [notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS]  # These use TF32.
        graph.deselect_numeric_notes(excluded_notes)
        graph.deselect_behavior_notes([self._cudnn.behavior_note.RUNTIME_COMPILATION])
        graph.check_support()

    def _build_plan(self, graph: Any, plan_index: int) -> _Plan | None:
        try:
            graph.build_plan_at_index(plan_index)
        except self._unsupported_errors:
            return None
        workspace_bytes = graph.get_workspace_size_plan_at_index(plan_index)
        if workspace_bytes > self._device.get_library_workspace().nbytes:
            return None
        return _Plan(graph, plan_index, graph.get_engine_and_knobs_at_index(plan_index))

    def _build_graph(self, key: ConvolutionKey) -> Any:
        data_types = self._cudnn.data_type
        graph = self._cudnn.pygraph(
            io_data_type=data_types.FLOAT if key.is_float32 else data_types.BFLOAT16,
            intermediate_data_type=data_types.FLOAT,
            compute_data_type=data_types.FLOAT,
            handle=self._handle,
        )
        shapes = {
            _X_UID: key.x_shape,
            _W_UID: key.w_shape,
            _Y_UID: key.y_shape,
            _BIAS_UID: (1, 1, 1, key.y_shape[3]),
        }

        def add_input(uid: int) -> Any:
            return graph.tensor(*_get_dims_and_strides(shapes[uid]), uid=uid)

        window = key.window
        geometry = {
            "stride": (window.stride_h, window.stride_w),
            "padding": (window.pad_h, window.pad_w),
            "dilation": (window.dilation_h, window.dilation_w),
        }
        if key.direction == "backward_data":
            output_uid = _X_UID
            output = graph.conv_dgrad(loss=add_input(_Y_UID), filter=add_input(_W_UID), **geometry)
        elif key.direction == "backward_filter":
            output_uid = _W_UID
            output = graph.conv_wgrad(image=add_input(_X_UID), loss=add_input(_Y_UID), **geometry)
        else:
            output_uid = _Y_UID
            output = graph.conv_fprop(image=add_input(_X_UID), weight=add_input(_W_UID), **geometry)
            if key.has_bias:
                output = graph.bias(output, add_input(_BIAS_UID))
            if key.has_relu:
                output = graph.relu(output)
        dims, strides = _get_dims_and_strides(shapes[output_uid])
        output.set_output(True).set_uid(output_uid).set_dim(dims).set_stride(strides)
        graph.validate()
        graph.build_operation_graph()
        return graph


def _get_dims_and_strides(shape: Shape) -> tuple[list[int], list[int]]:
    """Describe an NHWC array in cuDNN's order of axes, which is always NCHW."""
    batch_size, height, width, channel_count = shape
    strides = [height * width * channel_count, 1, width * channel_count, channel_count]
    return [batch_size, channel_count, height, width], strides
