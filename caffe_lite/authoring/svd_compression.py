"""The compression of InnerProduct layers by truncated SVD, as in Fast R-CNN.

A layer NAME becomes two smaller layers: NAME_L, and then NAME_U, which has the bias.
"""

import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import text_format
from scipy.linalg import eigh

from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.recipe import configure
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.fileio.backups import preserve_files
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.reading import read_text
from caffe_lite.fileio.writing import make_output_directory, write_file
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TEST, NetParameter
from caffe_lite.proto.weights import LayerWeights, Weights, read_weights, write_weights
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph, Node
from caffe_lite.runtime.parameters import describe_shape_mismatch

log = logging.getLogger("caffe_lite")

_BLOCK_COLUMNS = 2048
"""The number of a matrix's columns that are converted to float64 at a time."""


class LowRankFactors(NamedTuple):
    """The float32 factors whose product `left @ right` approximates a (rows, columns) matrix."""

    left: np.ndarray
    """(rows, rank)."""
    right: np.ndarray
    """(rank, columns)."""
    energy: float
    """The fraction of the sum of squared singular values that is retained."""


def compress_net(
    prototxt: PathLike,
    caffemodel: PathLike,
    target: Mapping[str, int] | PathLike,
    output_directory: PathLike | None = None,
) -> tuple[Path, Path]:
    """Factorize InnerProduct layers, and write the compressed weights and, if needed, their net.

    Args:
        prototxt: The uncompressed test net.
        caffemodel: Its weights.
        target: The rank for each layer name, or a prototxt that already has the factorized layers.
        output_directory: The default is the directory of `caffemodel`.

    Returns:
        The paths of the compressed net and of its weights.
    """
    weights = read_weights(caffemodel)
    graph = _load_test_graph(prototxt, weights)
    if isinstance(target, Mapping):
        compressed_graph = None
        ranks = target
    else:
        compressed_graph = _load_test_graph(target, weights)
        ranks = _infer_ranks(compressed_graph, graph)
    ranks_by_node = {
        _get_compressible_node(graph, name, rank): rank for name, rank in ranks.items()
    }
    _check_weights(graph, weights)

    directory = make_output_directory(output_directory or Path(caffemodel).parent)
    stem = Path(Path(caffemodel).name.removesuffix(".h5")).stem + "_svd"
    stem += "".join(f"_{name}_{rank}" for name, rank in ranks.items())
    weights_path = directory / f"{stem}.caffemodel"
    for node, rank in ranks_by_node.items():
        weights = _factorize_weights(weights, node, rank)
    if compressed_graph:
        prototxt_path = Path(compressed_graph.definition.location.path)
        _check_weights(compressed_graph, replace(weights, origin=f"{caffemodel}, once compressed,"))
        with preserve_files(weights_path):
            write_weights(weights_path, weights)
    else:
        prototxt_path = directory / f"{stem}.prototxt"
        with preserve_files(prototxt_path, weights_path):
            write_file(prototxt_path, _factorize_prototxt(graph.definition, ranks_by_node))
            compressed_graph = _load_test_graph(prototxt_path, weights)
            write_weights(weights_path, weights)
    change = _format_size_change(_count_params(graph), _count_params(compressed_graph))
    log.info("The net: %s", change)
    return prototxt_path, weights_path


def compute_truncated_svd(matrix: np.ndarray, rank: int) -> LowRankFactors:
    """Return the factors of the best approximation of that `rank` to a 2-D float32 `matrix`.

    The singular vectors of the shorter axis are the eigenvectors of its Gram matrix, which is far
    smaller than `matrix`. That squares the condition number, so it is computed in float64.
    """
    row_count, column_count = matrix.shape
    if row_count > column_count:
        transposed = compute_truncated_svd(matrix.T, rank)
        return LowRankFactors(transposed.right.T, transposed.left.T, transposed.energy)
    gram = np.zeros((row_count, row_count))
    for start in range(0, column_count, _BLOCK_COLUMNS):
        block = matrix[:, start : start + _BLOCK_COLUMNS].astype(np.float64)
        gram += block @ block.T
    total_energy = np.trace(gram)
    eigenvalues, eigenvectors = eigh(gram, subset_by_index=(row_count - rank, row_count - 1))
    left = eigenvectors[:, ::-1].astype(np.float32)
    energy = float(eigenvalues.sum() / total_energy) if total_energy else 1.0
    return LowRankFactors(left, left.T @ matrix, energy)


def _load_test_graph(prototxt: PathLike, weights: Weights) -> Graph:
    definition = NetDefinition.read(prototxt)
    graph = Graph(definition, Context(TEST, configure(definition, TEST, weights)))
    for node in graph.nodes:
        if node.layer.is_loss:
            raise node.create_error("this is a training net; to compress, give its test.prototxt")
    graph.infer_shapes()
    return graph


def _get_inner_products(graph: Graph) -> dict[str, Node]:
    return {node.layer.name: node for node in analyze_graph(graph).inner_products}


def _check_weights(graph: Graph, weights: Weights) -> None:
    """Require stored blobs of the right shapes for every layer that has params."""
    stored = {layer.name: layer for layer in weights.layers if layer.blobs}
    advice = "Give the net that belongs to these weights"
    for node in graph.nodes:
        if not node.params:
            continue
        if node.layer.name not in stored:
            raise node.create_error(f"{weights.origin} has no weights for this layer. {advice}")
        shapes = [param.shape for param in node.params]
        if mismatch := describe_shape_mismatch(shapes, stored[node.layer.name], weights.origin):
            raise node.create_error(f"{mismatch}. {advice}")


def _infer_ranks(compressed_graph: Graph, graph: Graph) -> dict[str, int]:
    """Return the rank of each layer of `graph` that `compressed_graph` replaces by two factors."""
    original_names = {node.layer.name for node in graph.nodes}
    nodes = _get_inner_products(compressed_graph)
    ranks = {}
    for lower_name, lower in nodes.items():
        if not lower_name.endswith("_L") or lower_name in original_names:
            continue
        name = lower_name.removesuffix("_L")
        if f"{name}_U" not in nodes:
            raise lower.create_error(f"an InnerProduct layer named '{name}_U' must follow this one")
        if len(lower.params) > 1:
            raise lower.create_error("the first factor must have no bias; add bias_term: false")
        _check_factorizable(compressed_graph, lower)
        _check_factorizable(compressed_graph, nodes[f"{name}_U"])
        ranks[name] = lower.params[0].shape[0]
    if not ranks:
        raise CaffeError(
            f"{compressed_graph.definition.location.path}: this net compresses no layer of "
            f"{graph.definition.location.path}. To compress fc6, for example, replace it with the "
            "InnerProduct layers fc6_L and fc6_U"
        )
    return ranks


def _get_compressible_node(graph: Graph, name: str, rank: int) -> Node:
    nodes = _get_inner_products(graph)
    if name not in nodes:
        raise CaffeError(
            f"{graph.definition.location.path}: the net has no InnerProduct layer '{name}' to "
            f"compress. Its InnerProduct layers are: {format_list(nodes) or 'none'}"
        )
    node = nodes[name]
    _check_factorizable(graph, node)
    output_count, input_count = node.params[0].shape
    max_rank = min(output_count, input_count)
    if not 1 <= rank <= max_rank:
        raise node.create_error(
            f"the weight matrix is {output_count} x {input_count}, so the rank must be from 1 to "
            f"{max_rank}, not {rank}"
        )
    layer_names = {other.layer.name for other in graph.nodes}
    for new_name in (f"{name}_L", f"{name}_U"):
        # Only the first factor has a new top.
        if new_name in layer_names or (new_name.endswith("_L") and new_name in graph.latest_values):
            raise node.create_error(
                f"the factors need the name '{new_name}'; rename the layer or blob that has it"
            )
    return node


def _check_factorizable(graph: Graph, node: Node) -> None:
    if node.layer.spec.inner_product_param.transpose:
        raise node.create_error("a layer with transpose: true cannot be compressed", "transpose")
    param_names = {param.name for param in node.layer.spec.param if param.name}
    for other in graph.nodes:
        if other is not node and any(param.name in param_names for param in other.layer.spec.param):
            raise node.create_error(
                f"this layer shares a param with layer '{other.layer.name}', so it cannot be "
                "compressed; give their params different names",
                "param",
            )


def _factorize_weights(weights: Weights, node: Node, rank: int) -> Weights:
    name = node.layer.name
    stored = {layer.name: layer for layer in weights.layers if layer.blobs}[name]
    matrix, *biases = (blob.reshape(param.shape) for blob, param in zip(stored.blobs, node.params))
    if not np.isfinite(matrix).all():
        raise CaffeError(
            f"{weights.origin}: the weights of layer '{name}' hold NaN or infinity; use an "
            "earlier snapshot"
        )
    factors = compute_truncated_svd(matrix, rank)
    factorized_size = factors.left.size + factors.right.size
    change = _format_size_change(matrix.size, factorized_size)
    log.info("%s: rank %d keeps %.1f%% of the energy; %s", name, rank, 100 * factors.energy, change)
    if factorized_size >= matrix.size:
        log.warning("%s is no smaller at rank %d; choose a lower rank", name, rank)
    lower = LayerWeights(f"{name}_L", "InnerProduct", [factors.right])
    upper = LayerWeights(f"{name}_U", "InnerProduct", [factors.left, *biases])
    layers = [layer for layer in weights.layers if layer.name not in (name, lower.name, upper.name)]
    return replace(weights, layers=[*layers, lower, upper])


def _factorize_prototxt(definition: NetDefinition, ranks: Mapping[Node, int]) -> str:
    """Return the compressed net's text.

    The original file is edited line by line, which keeps its comments. If that does not parse to
    the expected message, the message is serialized instead.
    """
    lines = read_text(definition.location.path).split("\n")
    expected_message = deepcopy(definition.message)
    for node, rank in ranks.items():
        lower, upper = _create_factor_layers(node.layer.spec, rank)
        layer_index = list(expected_message.layer).index(node.layer.spec)
        expected_message.layer[layer_index].CopyFrom(upper)
        expected_message.layer.insert(layer_index, lower)
        for field, value in (("name", upper.name), ("bottom", lower.name)):
            line_index = node.location.find_field(field).line - 1
            pattern = rf"""(\b{field}\s*:\s*)(["']).*?\2"""
            lines[line_index] = re.sub(pattern, rf"\1\g<2>{value}\2", lines[line_index], count=1)
        lower_text = text_format.MessageToString(NetParameter(layer=[lower]))
        lines[node.location.line - 1] = lower_text + lines[node.location.line - 1]
    text = "\n".join(lines)
    with suppress(text_format.ParseError):
        if text_format.Parse(text, NetParameter()) == expected_message:
            return text
    return str(text_format.MessageToString(expected_message))


def _create_factor_layers(spec: Any, rank: int) -> tuple[Any, Any]:
    """Return the messages of NAME_L and NAME_U. The latter keeps the original top's name."""
    lower_name = f"{spec.name}_L"
    settings = {"num_output": rank, "bias_term": False}
    if spec.inner_product_param.HasField("axis"):
        settings["axis"] = spec.inner_product_param.axis
    lower = type(spec)(
        name=lower_name,
        type=spec.type,
        bottom=spec.bottom,
        top=[lower_name],
        include=spec.include,
        exclude=spec.exclude,
        inner_product_param=settings,
    )
    upper = deepcopy(spec)
    upper.name = f"{spec.name}_U"
    upper.bottom[0] = lower_name
    if upper.inner_product_param.axis < 0:
        upper.inner_product_param.axis = -1  # The first factor has flattened the later axes.
    return lower, upper


def _count_params(graph: Graph) -> int:
    return sum(math.prod(param.shape) for node in graph.nodes for param in node.params)


def _format_size_change(old_count: int, new_count: int) -> str:
    return f"{old_count:,} parameters become {new_count:,}"
