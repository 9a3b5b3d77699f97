"""Turning the convolutions of an ONNX graph to 8-bit integers, by onnxruntime's static quantisation."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from contreg_d2.errors import UserError
from contreg_d2.runtime.backends import import_extra

_QUANTISED = ["Conv", "Relu", "Clip", "Sigmoid", "Mul", "Add", "MaxPool", "Resize", "Concat", "Split"]


def quantise(source: Path, inputs: Iterable[tuple[np.ndarray, np.ndarray]], scratch: Path) -> Any:
    """The graph in the .onnx file `source` as a ModelProto with 8-bit weights and activations.

    Args:
        inputs: the graph's `images` and `sizes`, on which the range of each activation is measured.
        scratch: a folder for temporary files.
    """
    onnx, quantization = import_extra("onnx"), import_extra("onnxruntime.quantization")
    nodes = onnx.load(source).graph.node
    if any(node.op_type == "QuantizeLinear" for node in nodes):
        raise UserError("the model is in INT8 already")
    if not (body := _convolutional_body(nodes)):
        raise UserError("the model has no convolutions to turn to INT8")
    feeds = ({"images": images, "sizes": sizes} for images, sizes in inputs)
    logging.disable(logging.WARNING)  # its advice is for those who call it
    try:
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
    finally:
        logging.disable(logging.NOTSET)
    model = onnx.load(scratch / "quantised.onnx")
    # The limits of a ReLU6 are left over, and onnxruntime would warn of each at every start.
    used = set(_inputs(model.graph))
    for index, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type == "Constant" and node.output[0] not in used:
            del model.graph.node[index]
    return model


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
