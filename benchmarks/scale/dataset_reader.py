"""The measured process of `scale datasets`: IMAGE_COUNT IMDB [PROPOSAL_FILE]."""

import logging
import sys

from caffe_lite.datasets.opening import open_imdb


def main(image_count: str, imdb: str, proposals_path: str | None = None) -> None:
    """Open the dataset and, if a file is named, its proposals."""
    logging.disable()
    dataset = open_imdb(imdb, "")
    assert len(dataset.examples) == int(image_count)
    if proposals_path:
        from caffe_lite.datasets.proposals import with_proposals  # Its import counts only here.

        with_proposals(dataset, [proposals_path], "", "")


if __name__ == "__main__":
    main(*sys.argv[1:])
