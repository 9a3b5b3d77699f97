"""How far an ONNX graph's outputs are from those of the PyTorch module that it was traced from."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .onnx_model import open_session

_TIE = 1e-3  # scores this close, relatively, may be ranked either way


def difference(module: nn.Module, model: Any, images: Tensor, sizes: Tensor) -> float:
    """The largest over all scores, and all corners as shares of the input's side. `model` is a ModelProto."""
    probed = deepcopy(model)
    for node in probed.graph.node:
        if node.op_type == "TopK":
            probed.graph.output.add(name=node.output[1])
    session = open_session(probed.SerializeToString())
    outputs = session.run(None, {"images": images.numpy(), "sizes": sizes.numpy()})
    boxes, scores, *rankings = map(torch.from_numpy, outputs)
    with torch.no_grad(), _TiesBrokenAs(rankings):
        own_boxes, own_scores = module(images, sizes)
    errors = torch.cat([(boxes - own_boxes) / images.shape[3], scores - own_scores], 2)
    return float(errors.abs().max())


class _TiesBrokenAs(TorchFunctionMode):
    """Each `topk` takes the other runtime's ranking, if that is as good as its own.

    A barely trained model scores all its proposals alike, and rounding alone decides which ones it keeps.
    """

    def __init__(self, rankings: Iterable[Tensor]) -> None:
        super().__init__()
        self._rankings = iter(rankings)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = func(*args, **(kwargs or {}))
        if func is not Tensor.topk:
            return own
        ranking = next(self._rankings)
        values = args[0].gather(-1, ranking)
        return type(own)((values, ranking)) if torch.allclose(values, own.values, rtol=_TIE) else own
