"""Input and DummyData."""

from collections.abc import Sequence

from caffe_lite.backends.device import Shape
from caffe_lite.errors import LayerError
from caffe_lite.proto.schema import FillerParameter
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.fillers import check_filler, generate_filler_values
from caffe_lite.runtime.layer import ONE_OR_MORE, Layer
from caffe_lite.runtime.registry import register


class _Source(Layer):
    bottom_counts = (0,)
    top_counts: Sequence[int] = ONE_OR_MORE
    manages_top_shapes = True

    def _one_for_each_top(self, items: list, field: str) -> list:
        if len(items) not in (1, len(self.spec.top)):
            raise LayerError(f"give {field} once, or once for each top", field)
        return items * len(self.spec.top) if len(items) == 1 else items


@register("Input", "input_param")
class Input(_Source):
    tops_are_inputs = True

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        declared = [tuple(shape.dim) for shape in self.spec.input_param.shape]
        return self._one_for_each_top(declared or [()], "shape")

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        """The user fills the tops."""


@register("DummyData", "dummy_data_param")
class DummyData(_Source):
    """Constant tops are filled once, so users may overwrite them; others at each pass."""

    def setup(self) -> None:
        settings = self.spec.dummy_data_param
        shapes = [tuple(shape.dim) for shape in settings.shape]
        old_fields = ("num", "channels", "height", "width")
        if any(getattr(settings, field) for field in old_fields):
            if shapes:
                raise LayerError(
                    "give shape, or num, channels, height and width, not both", "shape"
                )
            sizes = (self._one_for_each_top(list(getattr(settings, f)), f) for f in old_fields)
            shapes = list(zip(*sizes))
        self.shapes = self._one_for_each_top(shapes, "shape")
        fillers = list(settings.data_filler) or [FillerParameter()]
        self.fillers = self._one_for_each_top(fillers, "data_filler")
        for filler, shape in zip(self.fillers, self.shapes):
            check_filler(filler, shape, "data_filler")

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        return self.shapes

    def _fill(self, top: list[Blob], constants: bool) -> None:
        for index, (blob, filler) in enumerate(zip(top, self.fillers)):
            if (filler.type == "constant") == constants:
                blob.values.assign(
                    generate_filler_values(filler, blob.shape, self.derive_rng_key(str(index)))
                )

    def initialize_tops(self, top: list[Blob]) -> None:
        self._fill(top, constants=True)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        self._fill(top, constants=False)
