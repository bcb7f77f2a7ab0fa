"""The selection of the images that a score is computed on."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from caffe_lite.datasets.dataset import Dataset, Metric
from caffe_lite.datasets.issues import summarize_issues
from caffe_lite.datasets.opening import open_imdb
from caffe_lite.errors import CaffeError
from caffe_lite.evaluation.training_images import RunOnce, exclude_training_images

_TRAINED_ADVICE = "Give --imdb other images, or add --include-trained to score these anyway"


@dataclass(frozen=True)
class DatasetSelection:
    """The user's choice of images for `test`, `reval` and `eval-recall`.

    Attributes:
        imdb: The dataset's name, as `open_imdb` takes it.
        metric: The definition of AP, or None for the dataset's default.
        skip_unusable: Whether a dataset with missing or unreadable files may be scored.
        include_trained: Whether to score the images that the model was trained on as well.
    """

    imdb: str
    metric: Metric | None = None
    skip_unusable: bool = False
    include_trained: bool = False

    def open_dataset(
        self,
        data_dir: str,
        training_images: Sequence[str] = (),
        *,
        run_once: RunOnce = operator.call,
    ) -> Dataset:
        """Open the selected images.

        Args:
            data_dir: The setting DATA_DIR.
            training_images: The model's record of the images that it was trained on.
            run_once: See `RunOnce`.

        Raises:
            CaffeError: Some images are unusable, or no held-out object is left to score.
        """
        dataset = open_imdb(self.imdb, data_dir, "test")
        if dataset.omissions and not self.skip_unusable:
            raise CaffeError(
                f"{dataset.imdb}: some images are left out, so a score would not be that of the "
                "whole set. Repair these, or add --skip-unusable to score the other "
                f"{len(dataset.examples)}:\n{summarize_issues(dataset.omissions, max_per_type=5)}"
            )
        dataset = replace(dataset, metric=self.metric or dataset.metric)
        if self.include_trained:
            return dataset
        return exclude_training_images(dataset, training_images, _TRAINED_ADVICE, run_once=run_once)
