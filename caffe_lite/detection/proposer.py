"""`Proposer`, which runs a region proposal network by itself."""

from collections.abc import Iterable, Iterator
from typing import Self

from caffe_lite import config
from caffe_lite.backends.ops import Ops
from caffe_lite.datasets.dataset import Example
from caffe_lite.detection.inference.model import TrainedModel, load_rpn_model, load_trained_weights
from caffe_lite.detection.inference.predictor import RpnPredictor, ScoredBoxes
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.weights import Weights
from caffe_lite.runtime.net import Net

TRAINING_PROPOSAL_SETTINGS = {"TEST.RPN_PRE_NMS_TOP_N": -1, "TEST.RPN_POST_NMS_TOP_N": 2000}
"""The settings for proposals on which a Fast R-CNN net is to be trained."""


class Proposer(RpnPredictor):
    """An RPN with its weights. Threads may share one; they take turns.

    Args:
        prototxt: The test net of an RPN, of the MATLAB release's RPN, or of a whole detector.
        weights: The trained weights.
        cfg: The settings that override those implied by the net and stored in the weights. The
            default is the process-wide `cfg`.
        device: The device to run on. The default is the process-wide one.
    """

    def __init__(
        self,
        prototxt: PathLike | NetDefinition,
        weights: PathLike | Weights,
        cfg: config.Config | None = None,
        device: Ops | None = None,
    ) -> None:
        self._load_model(load_rpn_model(prototxt, weights, cfg or config.cfg), device)

    @classmethod
    def from_model(cls, model: TrainedModel, *, device: Ops | None = None) -> Self:
        """Create a proposer from the result of `load_rpn_model`, whose settings are final."""
        proposer = cls.__new__(cls)
        proposer._load_model(model, device)
        return proposer

    def _load_model(self, model: TrainedModel, device: Ops | None) -> None:
        super().__init__(Net(model.build_graph(), device=device, keep=()))
        load_trained_weights(self.net, model.weights)

    def propose_examples(
        self, examples: Iterable[Example], batch_size: int | None = None
    ) -> Iterator[ScoredBoxes]:
        """Yield the result of `propose` for each of a dataset's `examples`."""
        return self.propose_many((example.image_path for example in examples), batch_size)
