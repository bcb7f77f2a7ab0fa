"""Validation of a solver file."""

from caffe_lite.backends.ops.optimizer import OptimizerType
from caffe_lite.errors import format_choices_hint
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.solver.lr_schedule import check_lr_policy


def get_optimizer_type(definition: SolverDefinition) -> OptimizerType:
    """Return the optimizer that the file's `type`, or the older `solver_type`, names."""
    settings = definition.message
    if settings.HasField("solver_type"):
        if settings.HasField("type"):
            message = "give type or the older solver_type, not both"
            raise definition.make_error("solver_type", message)
        return OptimizerType(settings.solver_type)
    if settings.type not in OptimizerType.__members__:
        hint = format_choices_hint(settings.type, OptimizerType.__members__)
        raise definition.make_error("type", f"unknown solver type '{settings.type}'.{hint}")
    return OptimizerType[settings.type]


def check_solver_settings(
    definition: SolverDefinition, optimizer_type: OptimizerType | None = None
) -> None:
    """Raise an error for the first invalid setting. `optimizer_type` replaces the file's `type`."""
    settings = definition.message
    if optimizer_type is None:
        optimizer_type = get_optimizer_type(definition)
    check_lr_policy(definition)
    if not settings.HasField("base_lr"):
        raise definition.make_error("base_lr", "base_lr is missing, so nothing would be learned")
    for name in ("iter_size", "average_loss"):
        value = getattr(settings, name)
        if value < 1:
            raise definition.make_error(name, f"{name} must be at least 1, not {value}")
    if settings.regularization_type not in ("L1", "L2"):
        message = f"regularization_type must be L1 or L2, not '{settings.regularization_type}'"
        raise definition.make_error("regularization_type", message)
    if settings.momentum and optimizer_type in (OptimizerType.AdaGrad, OptimizerType.RMSProp):
        message = f"{optimizer_type.name} takes no momentum; remove that field"
        raise definition.make_error("momentum", message)
    is_adam = optimizer_type == OptimizerType.Adam
    for name in ("momentum", "momentum2") if is_adam else ("rms_decay",):
        value = getattr(settings, name)
        if not 0 <= value < 1:
            message = f"{name} must be at least 0 and below 1, not {value:g}"
            raise definition.make_error(name, message)
