"""Writing a trained detector for deployment, without anything that only training needs."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from contreg_d2.errors import UserError
from contreg_d2.files import replacing
from contreg_d2.modeling import Detector
from contreg_d2.runs.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from contreg_d2.runs.folder import refuse_other_checkpoint
from contreg_d2.runtime.backends import Graph, import_extra
from contreg_d2.runtime.model_file import OUTPUTS, checksum, embed_surface_graph
from contreg_d2.runtime.pipeline import STRIDE
from contreg_d2.runtime.surface import PATCH
from contreg_d2.schema.values import with_values
from contreg_d2.surface.model import SurfaceModel

from .pipeline import description_of, restore_model

TOLERANCE = 1e-3  # for scores, the chances of a mask's cells, and corners as shares of the input's side
_OPSET = 17
_TIE = 1e-3  # scores this close, relatively, may be ranked either way


def export(weights: str | Path, output: str | Path) -> float | None:
    """Write a checkpoint as a .onnx file, or as a .pth file without its regulariser and training state.

    Returns:
        For a .onnx file, its greatest difference from PyTorch on generated images, and otherwise None.
    """
    weights, output = Path(weights), Path(output)
    suffix = output.suffix.lower()
    if suffix not in (".onnx", ".pth"):
        raise UserError(f"{output}: the name must end in .onnx or .pth")
    if suffix == ".pth":
        refuse_other_checkpoint(weights, output, new_rule=False)
    checkpoint = replace(load_checkpoint(weights), regularizer={}, training={})
    if suffix == ".pth":
        save_checkpoint(checkpoint, output)
        return None
    return _export_onnx(checkpoint, weights, output)


def same_graph(path: Path, model: Any) -> bool:
    """Whether the file `path` holds the network of the ModelProto `model`, whatever its rule."""
    onnx = import_extra("onnx")
    with suppress(Exception):  # it is no ONNX file, for which protobuf has errors of its own
        stored = onnx.load_from_string(path.read_bytes())
        # The tails in this entry tell one surface model from another, in whichever precision.
        surfaces = [[e.value for e in own.metadata_props if e.key == "surface"] for own in (stored, model)]
        return stored.graph == model.graph and surfaces[0] == surfaces[1]
    return False


def refuse_other_graph(output: Path, weights: Path, *models: Any) -> None:
    """Refuse an `output` that exists and holds none of `models`, which are ModelProtos made of `weights`."""
    if output.exists() and not any(same_graph(output, model) for model in models):
        raise UserError(
            f"{output} is not this export of {weights}, and would be lost: "
            "delete it, or choose another --output"
        )


def save_onnx(model: Any, metadata: Mapping[str, str], path: Path) -> None:
    """Write the ModelProto `model`, with `metadata` in place of its own and a checksum of all the rest."""
    onnx = import_extra("onnx")
    model.ClearField("metadata_props")
    graph, tail = model.SerializeToString(), onnx.ModelProto()
    onnx.helper.set_model_props(tail, {**metadata, "checksum": checksum(graph)})
    with replacing(path) as stream:
        stream.writelines([graph, tail.SerializeToString()])  # protobuf reads two messages in a row as one


class _Graph(nn.Module):
    """Padded uint8 pixels and the unpadded sizes in, candidates out."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        return self.detector.candidates(self.detector.normalise(images, sizes), sizes)


def _export_onnx(checkpoint: Checkpoint, weights: Path, output: Path) -> float:
    onnx = import_extra("onnx")
    import_extra("onnxruntime")
    cfg = checkpoint.cfg
    on_cpu = replace(checkpoint, cfg=with_values(cfg, {"MODEL.DEVICE": "cpu"}))
    detector = restore_model(on_cpu, weights).detector
    refusal = f"{weights}: {type(detector).__name__} cannot be exported to ONNX"
    if not isinstance(detector, Detector) or not detector.exportable:
        raise UserError(f"{refusal}; export a .pth file")
    graph, size, tiling = _Graph(detector).eval(), cfg.INPUT.SIZE, cfg.INPUT.TILING
    any_shape = tiling.MODE == "on" and size < tiling.WINDOW
    try:
        # Checked on another count and shape than it is traced on, so that any which the tracer fixed shows.
        model = onnx.load_from_string(_trace(graph, *_noise(2, size, size), any_shape))
        shape = (size + STRIDE, size + 3 * STRIDE) if any_shape else (size, size)
        distance = _difference(graph, model, *_noise(3, *shape))
    except Exception as error:  # neither the tracer's errors nor onnxruntime's have a common base
        cause = str(error).strip().partition("\n")[0]
        remedy = ", or train with INPUT.TILING.WINDOW 0" if any_shape else ""
        raise UserError(f"{refusal} ({cause}); export a .pth file{remedy}") from error
    if not distance <= TOLERANCE:
        raise UserError(
            f"{weights}: the ONNX graph differs from PyTorch by {distance:.2g}, so it was not written"
        )
    suppression = asdict(detector.suppression) if detector.suppression else None
    metadata = description_of(checkpoint, weights).to_metadata(suppression)
    onnx.helper.set_model_props(model, metadata)
    refuse_other_graph(output, weights, model)
    if checkpoint.surface:
        metadata |= embed_surface_graph(_surface_graph(checkpoint, weights))
    save_onnx(model, metadata, output)
    return distance


def _surface_graph(checkpoint: Checkpoint, weights: Path) -> bytes:
    """The surface model as an ONNX file of its own, for one tile of any shape."""
    model = SurfaceModel.restored(checkpoint.cfg, checkpoint.surface, weights)
    example, other = (_noise(1, PATCH * rows, PATCH * columns)[0] for rows, columns in ((4, 5), (7, 6)))
    traced = _to_onnx(model, (example,), {"images": {2: "height", 3: "width"}, "scores": {2: "cells"}})
    graph = Graph(traced, threads=torch.get_num_threads())
    scores = torch.from_numpy(graph.run(["scores"], {"images": other.numpy()})[0])
    with torch.no_grad():
        if not torch.allclose(scores, model(other), TOLERANCE, TOLERANCE):
            raise UserError(f"{weights}: its surface model differs in ONNX, so nothing was written")
    return traced


def _noise(count: int, height: int, width: int) -> tuple[Tensor, Tensor]:
    """The graph's inputs, of a surface's contrast: the full range is far outside what a network has seen."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(96, 160, (count, 3, height, width), dtype=torch.uint8, generator=generator)
    return images, torch.tensor([[height, width], [height * 3 // 4, width], [height, width * 5 // 8]])[:count]


def _trace(graph: _Graph, images: Tensor, sizes: Tensor, any_shape: bool) -> bytes:
    with torch.no_grad():
        names = ["images", "sizes", *OUTPUTS[: len(graph(images[:1], sizes[:1]))]]
    axes = {name: {0: "batch"} for name in names}
    if any_shape:
        axes["images"] |= {2: "height", 3: "width"}
        axes.get("masks", {}).update({2: "rows", 3: "columns"})
        axes["boxes"][1] = axes["scores"][1] = "candidates"
    return _to_onnx(graph, (images, sizes), axes)


def _to_onnx(module: nn.Module, inputs: tuple[Tensor, ...], axes: dict[str, dict[int, str]]) -> bytes:
    """`axes` names the inputs and then the outputs, each with its axes that may vary."""
    traced, names = BytesIO(), list(axes)
    with warnings.catch_warnings(), torch.no_grad():
        # The tracer warns of each shape that it fixes. The comparison with PyTorch shows whether any matters.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            inputs,
            traced,  # type: ignore[arg-type]
            input_names=names[: len(inputs)],
            output_names=names[len(inputs) :],
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )
    return traced.getvalue()


def _difference(module: nn.Module, model: Any, images: Tensor, sizes: Tensor) -> float:
    """The largest over all outputs, in the units of `TOLERANCE`. `model` is a ModelProto."""
    probed = deepcopy(model)
    for node in probed.graph.node:
        if node.op_type == "TopK":
            probed.graph.output.add(name=node.output[1])
    exported = Graph(probed.SerializeToString(), threads=torch.get_num_threads())
    outputs = exported.run(exported.outputs, {"images": images.numpy(), "sizes": sizes.numpy()})
    tensors, count = [*map(torch.from_numpy, outputs)], len(model.graph.output)
    with torch.no_grad(), _TiesBrokenAs(tensors[count:]):
        own = module(images, sizes)
    first, second = (
        torch.cat([each.flatten() for each in (boxes / images.shape[3], scores, *map(torch.sigmoid, logits))])
        for boxes, scores, *logits in (tensors[:count], own)
    )
    return float((first - second).abs().max())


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
