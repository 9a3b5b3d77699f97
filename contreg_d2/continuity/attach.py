"""The regulariser on named layers of any model, for a training loop of one's own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from .regularizer import ContinuityRegularizer
from .settings import ContinuitySettings


class AttachedRegularizer(nn.Module):
    """Reads the outputs of some layers and gives their continuity loss. The model itself is not changed.

        continuity = AttachedRegularizer(model, {"layer2": 128}, ContinuitySettings())
        optimizer = torch.optim.AdamW([*model.parameters(), *continuity.parameters()])
        with continuity.recording():
            outputs = model(images)
        loss = own_loss(outputs) + continuity(images, boxes)

    Args:
        layers: the output channels of each layer, by its name in `model.named_modules()`.
            Each must return one B×C×h×w map that spans the whole image.
    """

    def __init__(self, model: nn.Module, layers: Mapping[str, int], settings: ContinuitySettings) -> None:
        super().__init__()
        if not layers:
            raise ValueError("name at least one layer")
        known = dict(model.named_modules(remove_duplicate=False))
        for name in layers:
            if name not in known:
                children = ", ".join(child for child, _ in model.named_children())
                raise ValueError(f"the model has no layer {name!r}; its names start with {children}")
        # In a plain dict, so that the model's parameters do not count as this module's.
        self._layers = {name: (known[name], channels) for name, channels in layers.items()}
        self._maps: dict[str, Tensor] = {}
        self.regularizer = ContinuityRegularizer(layers, settings)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Wrap one forward pass. No hook outlives the block, so the model saves and copies as before."""
        self._maps = {}
        with ExitStack() as hooks:
            for name, (layer, _) in self._layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(self._record, name)))
            yield

    def forward(self, images: Tensor, boxes: Sequence[Tensor], *, valid: Tensor | None = None) -> Tensor:
        """λ·L_reg of the recorded pass, as a mean over its images.

        Args:
            images: the B×C×H×W batch.
            boxes: for each image, N×4 pixel corners. N may be 0.
            valid: B×H×W bool, false on padding.
        """
        maps, self._maps = self._maps, {}
        if missing := [name for name in self._layers if name not in maps]:
            raise ValueError(f"layer {missing[0]!r} gave no output; run the model inside `recording()` first")
        if len(boxes) != len(images):
            raise ValueError(f"expected a tensor of boxes for each of {len(images)} images, not {len(boxes)}")
        boxes = [corners.to(images.device) for corners in boxes]
        first, *others = self.regularizer(maps, images, boxes, valid=valid).values()
        return sum(others, first)

    def _record(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        channels = self._layers[name][1]
        if name in self._maps:
            raise ValueError(f"layer {name!r} ran twice in one recording, so its map is ambiguous")
        if not isinstance(output, Tensor) or output.ndim != 4 or output.shape[1] != channels:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(f"layer {name!r} must give a B×{channels}×h×w tensor, not {found}")
        self._maps[name] = output.clone()  # the next layer may work in place
