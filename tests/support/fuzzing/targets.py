"""The table of fuzz targets."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from support.fuzzing import data_targets, net_targets, weight_targets
from support.fuzzing.base import FuzzTarget


class TargetSpec(NamedTuple):
    """A target's factory, which takes an empty working directory, and its percentage of inputs."""

    create: Callable[[Path], FuzzTarget]
    weight: int


TARGETS = {
    "nets": TargetSpec(net_targets.create_net_target, 30),
    "kernels": TargetSpec(net_targets.create_kernel_target, 8),
    "solvers": TargetSpec(net_targets.create_solver_target, 4),
    "configs": TargetSpec(net_targets.create_config_target, 8),
    "caffemodels": TargetSpec(weight_targets.create_caffemodel_target, 5),
    "records": TargetSpec(weight_targets.create_record_target, 3),
    "states": TargetSpec(weight_targets.create_solver_state_target, 2),
    "hdf5": TargetSpec(weight_targets.create_hdf5_target, 3),
    "xml": TargetSpec(data_targets.create_xml_target, 7),
    "json_files": TargetSpec(data_targets.create_json_target, 7),
    "image_lists": TargetSpec(data_targets.create_image_list_target, 1),
    "images": TargetSpec(data_targets.create_image_target, 4),
    "pickles": TargetSpec(data_targets.create_pickled_proposal_target, 6),
    "mat_files": TargetSpec(data_targets.create_mat_proposal_target, 6),
    "proposal_archives": TargetSpec(data_targets.create_proposal_archive_target, 2),
    "detections": TargetSpec(data_targets.create_detection_archive_target, 2),
    "pickled_detections": TargetSpec(data_targets.create_pickled_detection_target, 2),
}
