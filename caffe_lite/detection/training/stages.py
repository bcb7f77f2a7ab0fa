"""The four stages of alternating training, and py-faster-rcnn's names for their files."""

from typing import NamedTuple

PROPOSER_FILE = "rpn_test.pt"
DETECTOR_FILE = "faster_rcnn_test.pt"


class Stage(NamedTuple):
    """One stage of alternating training."""

    infix: str
    """The round, "stage1" or "stage2". Each round trains both components."""
    component: str
    """The part that is trained, "rpn" or "fast_rcnn"."""
    schedule: str
    """The end of the solver's file name."""
    iterations: int
    """The default length, which is py-faster-rcnn's."""

    @property
    def name(self) -> str:
        return f"{self.infix}_{self.component}"

    @property
    def solver_file(self) -> str:
        return f"{self.name}_solver{self.schedule}.pt"

    @property
    def trains_rpn(self) -> bool:
        return self.component == "rpn"

    @property
    def shares_backbone(self) -> bool:
        """Whether the stage starts from the previous one, instead of the initial weights."""
        return self.infix == "stage2"


STAGES = [
    Stage("stage1", "rpn", "60k80k", 80000),
    Stage("stage1", "fast_rcnn", "30k40k", 40000),
    Stage("stage2", "rpn", "60k80k", 80000),
    Stage("stage2", "fast_rcnn", "30k40k", 40000),
]
