"""Generation of an RPN's proposal file for a dataset, for `rpn-generate` and `alt-opt`."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from caffe_lite.config import Config
from caffe_lite.datasets.dataset import Example
from caffe_lite.datasets.opening import open_imdb
from caffe_lite.datasets.proposals import write_proposals
from caffe_lite.detection.proposer import TRAINING_PROPOSAL_SETTINGS, Proposer
from caffe_lite.detection.workflows.model_loading import ModelLoader
from caffe_lite.detection.workflows.resumable_pass import ResumablePass
from caffe_lite.detection.workflows.user_settings import get_experiment_directory
from caffe_lite.fileio.backups import preserve_files
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.writing import make_output_directory
from caffe_lite.ranks import world

log = logging.getLogger("caffe_lite")


def write_rpn_proposals(
    loader: ModelLoader,
    imdb: str,
    *,
    output_directory: PathLike | None = None,
    batch_size: int | None = None,
    resume: bool = False,
) -> None:
    """Write an RPN's proposals to WEIGHTS_rpn_proposals.npz. All ranks must call this.

    Args:
        loader: The RPN. Its limits on proposals are those for training, unless the user set them.
        imdb: The dataset's name. A directory without a split means all of its images.
        output_directory: The file's directory. The default is output/EXP_DIR/IMDB/WEIGHTS.
        batch_size: The maximum number of images in one forward pass, or None to choose it.
        resume: Whether to continue an interrupted run.
    """
    base = Config()
    base.update(TRAINING_PROPOSAL_SETTINGS)
    proposer = loader.load_proposer(base)
    cfg = proposer.net.cfg
    dataset = open_imdb(imdb, cfg.DATA_DIR, "all")
    model_name = Path(loader.files.weights).stem
    default_directory = get_experiment_directory(cfg, dataset.name) / model_name
    directory = make_output_directory(output_directory or default_directory)
    path = directory / f"{model_name}_rpn_proposals.npz"
    generate_proposals(proposer, dataset.examples, path, resume=resume, batch_size=batch_size)


def generate_proposals(
    proposer: Proposer,
    examples: Sequence[Example],
    path: Path,
    *,
    resume: bool | None = False,
    batch_size: int | None = None,
) -> None:
    """Write the proposals of `examples` to the .npz file at `path`. All ranks must call this.

    An interrupted pass saves its completed images in the same directory.

    Args:
        proposer: The RPN.
        examples: The images, which the ranks divide among themselves.
        path: The file to write. An existing file is renamed to a backup.
        resume: Whether to continue an interrupted pass. None continues one if it exists.
        batch_size: The maximum number of images in a forward pass.
    """
    resume_hint = "repeat the command" if resume is None else "add --resume"
    dataset_pass = ResumablePass(path.parent, examples, [proposer.net], resume_hint=resume_hint)
    if resume is None:
        resume = dataset_pass.has_saved_rows

    def compute_rows(remaining_examples: Sequence[Example]) -> Iterator[np.ndarray]:
        propose_shard = partial(proposer.propose_examples, batch_size=batch_size)
        return map(np.column_stack, world.map_sharded(propose_shard, remaining_examples))

    def write_file(rows_by_image: list[np.ndarray]) -> None:
        boxes = [rows[:, :4] for rows in rows_by_image]
        scores = [rows[:, 4] for rows in rows_by_image]
        with preserve_files(path):
            write_proposals(path, examples, boxes, scores, proposer.net.info.training_images)

    with dataset_pass.collect_rows(compute_rows, resume) as rows_by_image:
        world.run_on_main_rank(lambda: write_file(rows_by_image))
    mean_count = sum(map(len, rows_by_image)) / len(examples)
    log.info("Wrote %.0f proposals per image for %d images to: %s", mean_count, len(examples), path)
