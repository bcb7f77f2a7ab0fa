"""The adapter that runs a user's Python layer. See docs/python-layers.md."""

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from caffe_lite import config
from caffe_lite.backends.device import Shape
from caffe_lite.errors import LayerError, format_suggestion
from caffe_lite.proto.schema import FillerParameter
from caffe_lite.runtime import python_layer
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.defaults import process_defaults
from caffe_lite.runtime.layer import ANY_COUNT, Layer, Param
from caffe_lite.runtime.python_import import format_porting_hint, import_user_module
from caffe_lite.runtime.registry import register
from caffe_lite.runtime.tensor import Tensor


@register("Python", "python_param")
class PythonLayer(Layer):
    """A subclass of `caffe.Layer`, named by python_param, with any bottoms and tops.

    As in Caffe, the user's object may keep its Blob objects and their arrays between calls. So it
    always receives the same Blob objects, which are bound to the net's tensors before each call.
    """

    bottom_counts = ANY_COUNT
    top_counts = ANY_COUNT
    is_user_defined = True
    manages_top_shapes = True
    works_in_place = True
    backward_reads_bottom = True
    backward_reads_top = True

    def setup(self) -> None:
        layer_class = self._import_layer_class()
        with self._enter_user_code("__init__()"):
            self.pycaffe_layer = layer_class(self.spec)
        self.blobs = python_layer.BlobList(self.context)
        self.pycaffe_layer.param_str = self.spec.python_param.param_str
        self.pycaffe_layer.param_str_ = self.spec.python_param.param_str
        self.pycaffe_layer.phase = python_layer.Phase(self.phase)
        self.pycaffe_layer.blobs = self.blobs
        self._user_bottoms: list[Blob] = []
        self._user_tops: list[Blob] = []
        self._bottom_diffs: list[Tensor] = []
        self._top_shape_cache: dict[tuple[Shape, ...], list[Shape]] = {}

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        key = tuple(shapes)
        if key not in self._top_shape_cache:
            self._top_shape_cache[key] = self._probe_top_shapes(shapes)
        return self._top_shape_cache[key]

    def declare_params(self, shapes: list[Shape]) -> list[Param]:
        return [Param(blob.shape, FillerParameter()) for blob in self.blobs]

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return ()

    def get_window(self, shapes: list[Shape]) -> None:
        return None

    def resize_tops(self, bottom: list[Blob], top: list[Blob]) -> None:
        user_bottoms, user_tops = self._bind_blobs(bottom, top)
        with self._enter_user_code("reshape()"):
            self.pycaffe_layer.reshape(user_bottoms, user_tops)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        user_bottoms, user_tops = self._bind_blobs(bottom, top)
        with self._enter_user_code("forward()"):
            self.pycaffe_layer.forward(user_bottoms, user_tops)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        user_bottoms, user_tops = self._bind_blobs(bottom, top)
        with self._enter_user_code("backward()"):
            self.pycaffe_layer.backward(user_tops, list(propagate_down), user_bottoms)
        for blob, user_blob, needs_gradient in zip(bottom, self._user_bottoms, propagate_down):
            if needs_gradient and user_blob.gradients is not blob.gradients:
                self.ops.copy(user_blob.gradients.read(), blob.gradients.write())

    def _import_layer_class(self) -> type:
        settings = self.spec.python_param
        with self._enter_user_code(f"importing {settings.module}", "module"):
            module = import_user_module(settings.module, self.context.module_directories)
        layer_class = getattr(module, settings.layer, None)
        if isinstance(layer_class, type) and issubclass(layer_class, python_layer.Layer):
            return layer_class
        hint = "" if layer_class else format_suggestion(settings.layer, dir(module))
        path = getattr(module, "__file__", settings.module)
        raise LayerError(
            f"{path} has no class '{settings.layer}' that derives from caffe.Layer.{hint}",
            "python_param",
        )

    def _probe_top_shapes(self, shapes: list[Shape]) -> list[Shape]:
        """Run the user's `reshape` on zeros.

        The first call also runs `setup`, on blobs that the net adopts afterwards.
        """
        context = self.context
        if not context.has_device:  # A graph that is only inspected has no device yet.
            context.ops = process_defaults.get_ops()
        is_first_call = not self._top_shape_cache
        blobs = context.setup_blobs if is_first_call else {}
        bottom = [blobs.setdefault(name, Blob.zeros(context, (0,))) for name in self.spec.bottom]
        top = [blobs.setdefault(name, Blob.zeros(context, (0,))) for name in self.spec.top]
        for blob, shape in zip(bottom, shapes):
            blob.resize(shape)
        if is_first_call:
            self._user_bottoms = [Blob(blob.values, blob.gradients) for blob in bottom]
            self._user_tops = [Blob(blob.values, blob.gradients) for blob in top]
            self._bottom_diffs = [Tensor(context) for _ in bottom]
            user_bottoms, user_tops = self._bind_blobs(bottom, top)
            with self._enter_user_code("setup()"):
                self.pycaffe_layer.setup(user_bottoms, user_tops)
        self.resize_tops(bottom, top)
        return [blob.shape for blob in top]

    def _bind_blobs(self, bottom: list[Blob], top: list[Blob]) -> tuple[list[Blob], list[Blob]]:
        """Point the user's Blob objects at the net's tensors, and return new lists of them."""
        # Each bottom has a private diff, as Caffe's Split layers provide: some layers fill it in
        # forward, or only in part.
        for user_blob, blob, diff in zip(self._user_bottoms, bottom, self._bottom_diffs):
            diff.resize(blob.values.shape, blob.values.row_count)
            user_blob.values = blob.values
            user_blob.gradients = diff
        for user_blob, blob in zip(self._user_tops, top):
            user_blob.values = blob.values
            user_blob.gradients = blob.gradients
        for index, (bottom_name, top_name) in enumerate(zip(self.spec.bottom, self.spec.top)):
            if bottom_name == top_name:  # In place, the bottom is the top.
                self._user_bottoms[index].values = top[index].values
                self._user_bottoms[index].gradients = top[index].gradients
        for blob in (*self._user_bottoms, *self._user_tops, *self.blobs):
            blob.renew_host_views()
        return list(self._user_bottoms), list(self._user_tops)

    @contextmanager
    def _enter_user_code(self, action: str, field: str = "") -> Iterator[None]:
        """Expose this net's settings as the global `cfg`, and turn exceptions into LayerErrors."""
        global_cfg = config.cfg
        net_cfg = self.context.cfg
        saved_values = {} if net_cfg is global_cfg else {key: global_cfg[key] for key in global_cfg}
        for key in saved_values:
            global_cfg[key] = net_cfg[key]
        try:
            yield
        except Exception as error:
            if process_defaults.is_pycaffe_script or isinstance(error, MemoryError):
                raise  # A script may expect to catch the exception that its layer raises.
            raise LayerError(_describe_user_error(action, error), field) from error
        finally:
            for key, value in saved_values.items():
                global_cfg[key] = value


def _describe_user_error(action: str, error: Exception) -> str:
    """Format `error` with the frames of its traceback that are in the user's code."""
    summary = traceback.TracebackException.from_exception(error)
    internal_files = ("<frozen ", __file__, import_user_module.__code__.co_filename)
    frames = [
        frame
        for frame in summary.stack
        if not frame.filename.startswith(internal_files) and frame.name != "import_module"
    ]
    # The last line would repeat the heading. A SyntaxError has its source on the lines before it.
    details = [*traceback.format_list(frames), *summary.format_exception_only()][:-1]
    heading = f"{action} failed: {type(error).__name__}: {error}"
    return f"{heading}\n{''.join(details)}".rstrip() + format_porting_hint(error)
