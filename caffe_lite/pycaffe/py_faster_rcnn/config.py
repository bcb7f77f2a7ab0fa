"""py-faster-rcnn's `fast_rcnn.config`."""

import os
from typing import Any

from caffe_lite.config import cfg, cfg_from_file, cfg_from_list
from caffe_lite.fileio.writing import make_output_directory

__all__ = ["cfg", "cfg_from_file", "cfg_from_list", "get_output_dir"]


def get_output_dir(imdb: Any, net: Any = None) -> str:
    """Create and return ROOT_DIR/output/EXP_DIR/<imdb.name>, or its subdirectory <net.name>."""
    net_name = net.name if net else ""
    directory = os.path.join(cfg.ROOT_DIR, "output", cfg.EXP_DIR, imdb.name, net_name)
    return str(make_output_directory(os.path.abspath(directory)))
