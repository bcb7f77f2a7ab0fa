"""The layers of makefile/frcnn that cannot run here.

They infer the shapes of their tops, so that the rest of the net can be inspected.
"""

from collections.abc import Sequence

from caffe_lite.backends.device import Shape
from caffe_lite.errors import LayerError
from caffe_lite.runtime.layer import ANY_COUNT, ONE_OR_MORE
from caffe_lite.runtime.registry import register

from ._base import DetectionLayer


class _UnsupportedProposalLayer(DetectionLayer):
    manages_top_shapes = True
    variable_tops = range(1 << 8)

    @property
    def _roi_count(self) -> int:
        return max(self.context.cfg.TEST.RPN_POST_NMS_TOP_N, 1)


@register("FrcnnProposal", origin="makefile/frcnn")
class FrcnnProposal(_UnsupportedProposalLayer):
    """A proposal layer whose anchors are in that fork's JSON settings file.

    Bottoms: probabilities, deltas and im_info.
    Tops: rois (R, 5, 1, 1) and, optionally, their scores (R, 1, 1, 1).
    """

    bottom_counts = (3,)
    top_counts = (1, 2)

    def setup(self) -> None:
        self.report_unsupported(
            "FrcnnProposal takes its anchors, stride and thresholds from makefile/frcnn's JSON "
            "settings file, which caffe_lite does not read. Replace it with a Proposal layer that "
            "has that file's values in proposal_param",
            "type",
        )

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        return [(self._roi_count, 5, 1, 1), (self._roi_count, 1, 1, 1)]


@register("Module", "module_param", origin="makefile/frcnn")
class Module(_UnsupportedProposalLayer):
    """A layer whose code is in a shared library of that fork.

    Tops: known only for the type FPNProposal, each of whose tops is rois (R, 5).
    """

    bottom_counts: Sequence[int] = ANY_COUNT
    top_counts = ONE_OR_MORE

    def setup(self) -> None:
        settings = self.spec.module_param
        message = (
            f"a Module layer runs {settings.type or 'code'} from makefile/frcnn's shared library "
            f"'{settings.module}', which caffe_lite cannot load. Rewrite it as a Python layer"
        )
        if settings.type != "FPNProposal":
            raise LayerError(message, "type")
        self.report_unsupported(message, "type")

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        return [(self._roi_count, 5)] * len(self.spec.top)
