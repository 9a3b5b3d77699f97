"""Writing a trained detector for deployment, without anything that only training needs."""

import warnings
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import torch
from torch import Tensor, nn

from contreg_d2.errors import UserError
from contreg_d2.files import replacing
from contreg_d2.modeling import Detector
from contreg_d2.runs.checkpoint import Checkpoint, load_checkpoint, save_checkpoint

from .onnx_model import describe, import_extra
from .parity import difference
from .predictor import restore_model

TOLERANCE = 1e-3  # for scores, and for corners as shares of the input's side
_OPSET = 17


def export(weights: str | Path, output: str | Path) -> float | None:
    """Write a .onnx file and return how far it is from PyTorch, or write a slim .pth file."""
    weights, output = Path(weights), Path(output)
    suffix = output.suffix.lower()
    if suffix not in (".onnx", ".pth"):
        raise UserError(f"{output}: the name must end in .onnx or .pth")
    if output.resolve() == weights.resolve():
        raise UserError(f"{output}: exporting over the checkpoint itself would lose its training state")
    checkpoint = replace(load_checkpoint(weights), regularizer={}, training={})
    if suffix == ".pth":
        save_checkpoint(checkpoint, output)
        return None
    return _export_onnx(checkpoint, weights, output)


class _Graph(nn.Module):
    """Padded uint8 pixels and the unpadded sizes in, candidates out."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        return self.detector.candidates(self.detector.normalise(images, sizes), sizes)


def _export_onnx(checkpoint: Checkpoint, weights: Path, output: Path) -> float:
    onnx = import_extra("onnx")
    import_extra("onnxruntime")
    on_cpu = replace(checkpoint, cfg=checkpoint.cfg.clone())
    on_cpu.cfg.MODEL.DEVICE = "cpu"
    detector = restore_model(on_cpu, weights).detector
    refusal = f"{weights}: {type(detector).__name__} cannot be exported to ONNX"
    if not isinstance(detector, Detector) or not detector.exportable:
        raise UserError(f"{refusal}; export a .pth file")
    graph, size = _Graph(detector).eval(), checkpoint.cfg.INPUT.SIZE
    # Noise of a surface's contrast: the full range would drive a network far outside what it has seen.
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(96, 160, (3, 3, size, size), dtype=torch.uint8, generator=generator)
    sizes = torch.tensor([[size, size], [size * 3 // 4, size], [size, size * 5 // 8]])
    try:
        # Traced on two images and checked on three, so that a fixed batch size shows.
        model = onnx.load_from_string(_trace(graph, images[:2], sizes[:2]))
        onnx.helper.set_model_props(model, describe(checkpoint, detector.suppression))
        distance = difference(graph, model, images, sizes)
    except Exception as error:  # neither the tracer's errors nor onnxruntime's have a common base
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{refusal} ({cause}); export a .pth file") from error
    if not distance <= TOLERANCE:
        raise UserError(
            f"{weights}: the ONNX graph differs from PyTorch by {distance:.2g}, so it was not written"
        )
    with replacing(output) as stream:
        stream.write(model.SerializeToString())
    return distance


def _trace(graph: _Graph, images: Tensor, sizes: Tensor) -> bytes:
    traced, names = BytesIO(), ["images", "sizes", "boxes", "scores"]
    with warnings.catch_warnings(), torch.no_grad():
        # The tracer warns of each shape that it fixes. The comparison with PyTorch shows whether any matters.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            graph,
            (images, sizes),
            traced,  # type: ignore[arg-type]
            input_names=names[:2],
            output_names=names[2:],
            dynamic_axes={name: {0: "batch"} for name in names},
            opset_version=_OPSET,
            dynamo=False,
        )
    return traced.getvalue()
