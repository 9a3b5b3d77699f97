"""Turning an ONNX graph to 8-bit integers: a detector's convolutions, or a surface model's products."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from contreg_d2.errors import UserError
from contreg_d2.runtime.backends import import_extra

_QUANTISED = ["Conv", "Relu", "Clip", "Sigmoid", "Mul", "Add", "MaxPool", "Resize", "Concat", "Split"]
_LARGE = 100_000  # weights; a smaller matrix takes little time
_LEVELS = 64  # of a weight, on each side of 0, with onnxruntime's `reduce_range`


def is_quantised(model: Any) -> bool:
    """Whether a ModelProto is in INT8."""
    return any(node.op_type == "QuantizeLinear" for node in model.graph.node)


def quantise(source: Path, inputs: Iterable[tuple[np.ndarray, np.ndarray]], scratch: Path) -> Any:
    """The graph in the .onnx file `source` as a ModelProto with 8-bit weights and activations.

    Args:
        inputs: the graph's `images` and `sizes`, on which the range of each activation is measured.
        scratch: a folder for temporary files.
    """
    onnx, quantization = import_extra("onnx"), import_extra("onnxruntime.quantization")
    floats = onnx.load(source).graph
    if not (body := _convolutional_body(floats.node)):
        raise UserError("the model has no convolutions to turn to INT8")
    feeds = ({"images": images, "sizes": sizes} for images, sizes in inputs)
    with _without_advice():
        quantization.quantize_static(
            source,
            scratch / "quantised.onnx",
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=_QUANTISED,
            nodes_to_quantize=body,
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            # Full 8-bit weights overflow on processors without VNNI, which would void the check.
            reduce_range=True,
        )
    model = onnx.load(scratch / "quantised.onnx")
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for kernels in floats.initializer:
        if len(kernels.dims) == 4 and (rounded := stored.get(f"{kernels.name}_quantized")):
            weights, steps = map(onnx.numpy_helper.to_array, (kernels, stored[f"{kernels.name}_scale"]))
            levels = round_keeping_sums(weights / steps.reshape(-1, 1, 1, 1))
            rounded.CopyFrom(onnx.numpy_helper.from_array(levels, rounded.name))
    # The limits of a ReLU6 are left over, and onnxruntime would warn of each at every start.
    used = set(_inputs(model.graph))
    for index, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type == "Constant" and node.output[0] not in used:
            del model.graph.node[index]
    return model


def quantise_products(model: Any, scratch: Path) -> Any:
    """A ModelProto with its large weight matrices in INT8. Their inputs' ranges are measured as it runs."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    large = [n.name for n in model.graph.node if n.op_type == "MatMul" and sizes.get(n.input[1], 0) > _LARGE]
    with _without_advice():
        import_extra("onnxruntime.quantization").quantize_dynamic(
            model,
            scratch / "products.onnx",
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=large,
            per_channel=True,
            reduce_range=True,
        )
    return import_extra("onnx").load(scratch / "products.onnx")


@contextmanager
def _without_advice() -> Iterator[None]:
    logging.disable(logging.WARNING)  # the quantiser's is for those who call it
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def round_keeping_sums(weights: np.ndarray) -> np.ndarray:
    """O×I×h×w weights as int8, rounded so that each h×w kernel and each I×h×w filter keeps its sum.

    Neighbouring pixels are alike, so the errors of plain rounding add up. This halves the error of a score.
    """

    def apportion(values: np.ndarray, totals: np.ndarray) -> np.ndarray:
        whole = np.floor(values)
        ranks = (whole - values).argsort(-1).argsort(-1)  # the largest remainders go up
        return whole + (ranks < (totals - whole.sum(-1))[..., None])

    kernels = weights.astype(float).reshape(*weights.shape[:2], -1)
    levels = apportion(kernels, apportion(kernels.sum(2), kernels.sum((1, 2)).round()))
    return levels.clip(-_LEVELS, _LEVELS).astype(np.int8).reshape(weights.shape)


def _inputs(graph: Any) -> Iterator[str]:
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _inputs(attribute.g)


def _convolutional_body(nodes: Sequence[Any]) -> list[str]:
    """The names of the nodes from the first convolutions up to, but without, the last ones.

    The last give the logits and box sides, which need more than 256 levels. `nodes` are in running order.
    """
    from_convolution: set[str] = set()
    for node in nodes:
        if node.op_type == "Conv" or (node.op_type != "Shape" and from_convolution.intersection(node.input)):
            from_convolution.update(node.output)
    to_convolution: set[str] = set()
    body = []
    for node in reversed(nodes):
        leads_on = node.op_type != "Shape" and bool(to_convolution.intersection(node.output))
        if leads_on or node.op_type == "Conv":
            to_convolution.update(node.input)
        if leads_on and from_convolution.intersection(node.output):
            body.append(node.name)
    return body
