"""The meta-architecture that adds the continuity losses to any registered detector."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.utils import comm
from torch import Tensor, nn

from contreg_d2.config.keys.model import continuity_settings
from contreg_d2.continuity import ContinuityRegularizer, ContinuitySettings
from contreg_d2.errors import UserError

from .detector import FeatureMap, named_outputs, stack_padded


@META_ARCH_REGISTRY.register()
class ContinuityDetector(nn.Module):
    """With no `settings`, and in evaluation, this runs exactly the bare detector.

    Beyond Detectron2's keys, an input may hold `valid` (H×W bool, false on fill pixels) and
    `region_boxes` (K×4: all that lowers the weight map, where that is more than the target boxes).
    """

    @configurable
    def __init__(
        self, *, detector: nn.Module, settings: ContinuitySettings | None, sources: Sequence[str]
    ) -> None:
        super().__init__()
        self.detector = detector
        self.regularizer = None
        if settings is not None:
            maps = _trainable_maps(detector, sources)
            self.regularizer = ContinuityRegularizer(
                {name: found.channels for name, found in maps.items()},
                settings,
                strides={name: found.stride for name, found in maps.items()},
            )

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "detector": build_detector(cfg, cfg.MODEL.CONTINUITY.DETECTOR),
            "settings": continuity_settings(cfg),
            "sources": cfg.MODEL.CONTINUITY.SOURCES,
        }

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        if not self.training or self.regularizer is None:
            return self.detector(batched_inputs)
        offered = offered_maps(self.detector)
        with recording({name: offered[name] for name in self.regularizer.sources}) as maps:
            losses = self.detector(batched_inputs)

        device = next(iter(maps.values())).device
        images = stack_padded([item["image"] for item in batched_inputs], 0)
        valid = stack_padded([_valid_pixels(item) for item in batched_inputs], 0)
        boxes = [item.get("region_boxes", item["instances"].gt_boxes.tensor) for item in batched_inputs]
        terms = self.regularizer(
            maps, images.to(device), [b.to(device) for b in boxes], valid=valid.to(device)
        )
        # The ratio of the two losses must not depend on the batch size.
        summed = getattr(self.detector, "sums_over_batch", False)
        scale = len(batched_inputs) * comm.get_world_size() if summed else 1
        return {**losses, **{name: term * scale for name, term in terms.items()}}


def build_detector(cfg: CfgNode, name: str) -> nn.Module:
    detectors = sorted(known for known, _ in META_ARCH_REGISTRY if known != "ContinuityDetector")
    if name not in detectors:
        raise UserError(f"unknown detector {name}; the registered ones are {', '.join(detectors)}")
    return META_ARCH_REGISTRY.get(name)(cfg)


def offered_maps(detector: Any) -> dict[str, FeatureMap]:
    """What `feature_maps()` names or, for Detectron2's own detectors, the backbone's outputs."""
    if hasattr(detector, "feature_maps"):
        return detector.feature_maps()
    bottom_up = getattr(detector.backbone, "bottom_up", None)
    return (named_outputs(bottom_up) if bottom_up is not None else {}) | named_outputs(detector.backbone)


@contextmanager
def recording(sources: Mapping[str, FeatureMap]) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that a forward pass inside the block fills with these maps."""
    maps: dict[str, Tensor] = {}

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        maps[name] = sources[name].select(output)

    with ExitStack() as hooks:
        for name, source in sources.items():
            hooks.enter_context(source.module.register_forward_hook(partial(record, name)))
        yield maps


def _valid_pixels(item: dict[str, Any]) -> Tensor:
    return item["valid"] if "valid" in item else torch.ones_like(item["image"][0], dtype=torch.bool)


def _trainable_maps(detector: nn.Module, names: Sequence[str]) -> dict[str, FeatureMap]:
    offered = offered_maps(detector)
    # Only a forward pass shows whether anything before a map can learn.
    with recording(offered) as maps, torch.enable_grad(), torch.random.fork_rng(devices=[]):
        detector.eval()([{"image": torch.zeros(3, 64, 64, dtype=torch.uint8)}])
    detector.train()
    usable = [name for name in offered if maps[name].requires_grad]
    advice = f"The usable maps are {', '.join(usable)}."
    if not names:
        raise UserError(f"MODEL.CONTINUITY.SOURCES is empty. {advice}")
    for name in names:
        if name in usable:
            continue
        if name in offered:
            cause = "is frozen (MODEL.BACKBONE.FREEZE_AT), so the loss could teach it nothing"
        elif any(word in str(name).lower() for word in ("quer", "decoder")):
            cause = "means object queries, which have no spatial order"
        else:
            cause = "is not a map of this detector"
        raise UserError(f"MODEL.CONTINUITY.SOURCES: {name} {cause}. {advice}")
    return {name: offered[name] for name in names}
