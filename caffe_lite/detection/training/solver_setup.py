"""Construction of a trainer's solver and data loader."""

import logging
from dataclasses import replace

from caffe_lite.backends.ops import Ops
from caffe_lite.config import Config
from caffe_lite.datasets.dataset import Dataset
from caffe_lite.datasets.proposals import with_proposals
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.training.checks.class_counts import check_class_counts
from caffe_lite.detection.training.checks.net_checks import (
    build_custom_data_graph,
    build_training_graph,
    log_anchor_coverage,
)
from caffe_lite.detection.training.data_loader import DataLoader
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.ranks import world
from caffe_lite.solver.solver import Solver

log = logging.getLogger("caffe_lite")


def build_solver(
    definition: SolverDefinition,
    dataset: Dataset | None,
    cfg: Config,
    device: Ops | None,
    seed: int | None,
) -> tuple[Solver, int | None]:
    """Build and check the training graph, and create a solver that adopts it.

    The arguments are those of `Trainer`. All ranks must call this, and get the main rank's seed.

    Returns:
        The solver, and the number of classes that its net scores, including the background. That
        number is None for an RPN alone, or without a dataset.
    """
    output_count = None
    if dataset is None:
        graph = build_custom_data_graph(definition, cfg)
    else:
        graph = build_training_graph(definition, cfg)
        if definition.message.test_iter:
            location = definition.location.find_field("test_iter")
            log.warning(
                "%s: test nets are not run here; a detector is validated with --val", location
            )
        # This precedes shape inference, whose error for a wrong count would be less helpful.
        output_count = check_class_counts(graph, dataset.classes)
    if seed is None:
        solver_seed = definition.message.random_seed
        seed = solver_seed if solver_seed >= 0 else cfg.RNG_SEED
    main_seed = world.gather(seed)[0]
    return Solver(definition, graph=graph, device=device, seed=main_seed, keep=()), output_count


def create_data_loader(solver: Solver, dataset: Dataset, classes: list[str]) -> DataLoader:
    """Return a data loader that feeds the solver's net, whose outputs are `classes`.

    If the net needs proposals and `dataset` lacks them, TRAIN.PROPOSAL_METHOD supplies them.
    """
    net = solver.net
    needs_proposals = analyze_graph(net.graph).needs_proposals
    if needs_proposals and any(example.proposals is None for example in dataset.examples):
        dataset = with_proposals(dataset, [], net.cfg.TRAIN.PROPOSAL_METHOD, net.cfg.DATA_DIR)
    data_loader = DataLoader(
        dataset,
        classes,
        net.cfg,
        net.context.seed,
        has_proposals=needs_proposals,
        passes_per_iteration=solver.passes_per_iteration,
        is_local_pass=solver.is_local_pass,
    )
    log_anchor_coverage(net.graph, replace(dataset, examples=data_loader.examples))
    data_loader.attach_to(net.graph)
    return data_loader
