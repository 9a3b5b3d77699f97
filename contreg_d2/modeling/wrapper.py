"""The meta-architecture that adds the continuity losses to any registered detector, and building it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.evaluation import inference_context
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from contreg_d2.continuity import ContinuityRegularizer, ContinuitySettings
from contreg_d2.continuity.regularizer import TeacherView
from contreg_d2.data.sampling.augment import rescale
from contreg_d2.errors import UserError
from contreg_d2.schema.keys import class_counts, continuity_settings, registered_detector
from contreg_d2.schema.values import one_of, require, with_values

from .detector import FeatureMap, named_outputs, stack_padded
from .devices import resolve_device
from .heads.masks import allow_bare_boxes
from .masked_pass import hide_blocks, running_statistics_held
from .ops.cpu_tuning import tune_for_cpu
from .stock import repair


@dataclass(frozen=True)
class StockInputs:
    """Resizes images from Detectron2's own tools as training did, and refuses those that need more."""

    size: int
    tiled: bool
    scale: float
    deep: bool

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "StockInputs | None":
        """None unless Detectron2's own resizing is off, as it is in a run's config.yaml."""
        keys = cfg.INPUT
        if keys.MIN_SIZE_TEST or not keys.SIZE:
            return None
        return cls(keys.SIZE, keys.TILING.MODE == "on", keys.TILING.SCALE, bool(keys.INTENSITY_RANGE))

    def __call__(self, item: dict[str, Any]) -> dict[str, Any]:
        height, width = item["image"].shape[1:]
        advice = "which Detectron2's own tools cannot prepare; use contreg_d2.inference.Predictor"
        if self.deep:
            raise UserError(f"this model was trained on images deeper than 8 bits, {advice}")
        scale = self.scale if self.tiled else self.size / max(height, width)
        if self.tiled and round(scale * max(height, width)) > self.size:
            raise UserError(f"this model sees a {width} × {height} image in tiles, {advice}")
        if scale == 1:
            return item
        pixels = item["image"].permute(1, 2, 0).round().clamp(0, 255).byte().contiguous().cpu().numpy()
        image = torch.from_numpy(rescale(pixels, scale)).permute(2, 0, 1)
        return {"height": height, "width": width, **item, "image": image}


@META_ARCH_REGISTRY.register()
class ContinuityDetector(nn.Module):
    """The meta-architecture that adds the continuity losses to another. Build it with `cfg`, or by keyword.

    With no `settings`, and in evaluation, it runs exactly the bare detector. Beyond Detectron2's keys, a
    training input may hold `valid` (the H×W padding mask, false on fill pixels), `region_boxes` (K×4: all
    that lowers the weight map, where that is more than the target boxes) and `region_mask` (H×W bool: the
    defects' own pixels, in place of the boxes). One whose `labelled` is False feeds the regulariser alone.

    Args:
        detector: any of Detectron2's meta-architectures, or a `Detector`.
        settings: those of the regulariser.
        sources: the names of the detector's maps to regularise.
        stock_inputs: applied to each input in evaluation.
        stop_iter: the number of steps after which the continuity losses are 0. With 0 they never are.
    """

    @configurable
    def __init__(
        self,
        *,
        detector: nn.Module,
        settings: ContinuitySettings | None,
        sources: Sequence[str],
        stock_inputs: StockInputs | None = None,
        stop_iter: int = 0,
    ) -> None:
        super().__init__()
        self.detector, self._stock_inputs, self._stop_iter = detector, stock_inputs, stop_iter
        self.register_load_state_dict_pre_hook(_accept_bare_weights)
        self.regularizer = None
        self._teachers = [detector]  # in a list, so that it is not one of this module's children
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
            "stock_inputs": StockInputs.from_config(cfg),
            "stop_iter": cfg.MODEL.CONTINUITY.STOP_ITER,
        }

    @property
    def regularising(self) -> bool:
        """Whether the continuity losses count in the present step."""
        stopped = self._stop_iter and get_event_storage().iter >= self._stop_iter
        return self.regularizer is not None and not stopped

    def learn_from(self, teacher: nn.Module) -> None:
        """Take the targets of a taught method from this copy of the detector, and not from itself."""
        self._teachers = [teacher]

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        if not self.training and self._stock_inputs:
            batched_inputs = [self._stock_inputs(item) for item in batched_inputs]
        if not self.training:
            return self.detector(batched_inputs)
        labelled = [item for item in batched_inputs if item.get("labelled", True)]
        if self.regularizer is None:
            return self.detector(labelled)
        unlabelled = [item for item in batched_inputs if not item.get("labelled", True)]
        if self.regularizer.taught:
            # A detector that learns its labels from images with holes does far worse on whole ones.
            losses, terms = self.detector(labelled), self._taught(self.regularizer, unlabelled or labelled)
        else:
            losses, terms = self._regularised(self.regularizer, labelled)
            if unlabelled:
                share = len(unlabelled) / len(batched_inputs)
                more = self._regularised(self.regularizer, unlabelled)[1]
                terms = {name: term.lerp(more[name], share) for name, term in terms.items()}
        # The ratio of the two losses must not depend on the batch size.
        summed = getattr(self.detector, "sums_over_batch", False)
        scale = len(labelled) * comm.get_world_size() if summed else 1
        scale *= self.regularising  # and not left out, since several processes need every gradient
        return {**losses, **{name: term * scale for name, term in terms.items()}}

    def _regularised(
        self, regularizer: ContinuityRegularizer, items: list[dict[str, Any]]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The detector's losses and the regulariser's."""
        with recording(_named_maps(self.detector, regularizer.sources)) as maps:
            losses = self.detector(items)
        return losses, _terms(regularizer, maps, items)

    def _taught(self, regularizer: ContinuityRegularizer, items: list[dict[str, Any]]) -> dict[str, Tensor]:
        """The regulariser's losses on these inputs with blocks hidden."""
        shown, hidden = hide_blocks(items, regularizer.settings)
        seen = teacher_maps(self._teachers[0], regularizer.sources, items)
        sources = _named_maps(self.detector, regularizer.sources)
        with running_statistics_held(self.detector), recording(sources, stop=True) as maps:
            self.detector(shown)
        hidden = hidden.to(next(iter(maps.values())).device, non_blocking=True)
        return _terms(regularizer, maps, items, TeacherView(seen, hidden))


def _terms(
    regularizer: ContinuityRegularizer,
    maps: dict[str, Tensor],
    items: list[dict[str, Any]],
    teacher: TeacherView | None = None,
) -> dict[str, Tensor]:
    device = next(iter(maps.values())).device
    images = stack_padded([item["image"] for item in items], 0)
    boxes = [item.get("region_boxes", item["instances"].gt_boxes.tensor) for item in items]
    masks = {"valid": stack_padded([_valid_pixels(item) for item in items], 0)}
    if all("region_mask" in item for item in items):
        masks["regions"] = stack_padded([item["region_mask"] for item in items], 0)
    return regularizer(
        maps,
        images.to(device, non_blocking=True),
        [corners.to(device, non_blocking=True) for corners in boxes],
        **{name: mask.to(device, non_blocking=True) for name, mask in masks.items()},
        teacher=teacher,
    )


@torch.no_grad()
def teacher_maps(
    teacher: nn.Module, sources: Sequence[str], items: list[dict[str, Any]]
) -> dict[str, Tensor]:
    """The teacher's maps of these inputs, in evaluation mode."""
    with inference_context(teacher), recording(_named_maps(teacher, sources), stop=True) as maps:
        teacher([{"image": item["image"]} for item in items])
    return maps


def build_detector(cfg: CfgNode, name: str) -> nn.Module:
    """The meta-architecture that is registered as `name`, for MODEL.NUM_CLASSES classes."""
    detector_class, classes = registered_detector(name), cfg.MODEL.NUM_CLASSES
    if classes < 1:
        raise UserError("MODEL.NUM_CLASSES is not set: set it, or use the config.yaml in a run's folder")
    detector = detector_class(with_values(cfg, class_counts(cfg)))
    if cfg.MODEL.MASK_ON and isinstance(detector, GeneralizedRCNN):
        allow_bare_boxes(detector.roi_heads.mask_head)
    repair(detector)
    if cfg.MODEL.CPU_TUNING:
        tune_for_cpu(detector)
    return detector


def offered_maps(detector: Any) -> dict[str, FeatureMap]:
    """What `feature_maps()` names or, for Detectron2's own detectors, the backbone's outputs."""
    if hasattr(detector, "feature_maps"):
        return detector.feature_maps()
    bottom_up = getattr(detector.backbone, "bottom_up", None)
    return (named_outputs(bottom_up) if bottom_up is not None else {}) | named_outputs(detector.backbone)


def _named_maps(detector: nn.Module, names: Sequence[str]) -> dict[str, FeatureMap]:
    offered = offered_maps(detector)
    return {name: offered[name] for name in names}


class _Recorded(Exception):
    """Ends a forward pass whose result nobody needs."""


@contextmanager
def recording(sources: Mapping[str, FeatureMap], stop: bool = False) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that the first forward pass inside the block fills with these maps.

    Args:
        stop: leave the block as soon as the dict is full.
    """
    maps: dict[str, Tensor] = {}

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if name not in maps:  # under flip averaging, later passes are of flipped views
            maps[name] = sources[name].select(output).clone()  # the next layer may work in place
        if stop and len(maps) == len(sources):
            raise _Recorded

    with ExitStack() as hooks, suppress(_Recorded):
        for name, source in sources.items():
            hooks.enter_context(source.module.register_forward_hook(partial(record, name)))
        yield maps


def _accept_bare_weights(wrapper: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A checkpoint holds the detector's weights under their own names.

    Detectron2's checkpointer only warns of those that it cannot place, and would leave them random.
    """
    given = [name.removeprefix(prefix) for name in state if name.startswith(prefix)]
    if not given or any(name.startswith(("detector.", "regularizer.")) for name in given):
        return
    for name in given:
        state[f"{prefix}detector.{name}"] = state.pop(prefix + name)
    own = [name for name, _ in wrapper.get_submodule("detector").named_parameters()]
    if missing := [name for name in own if f"{prefix}detector.{name}" not in state]:
        raise UserError(
            f"the weights are of another detector: {len(missing)} are missing, such as {missing[0]}"
        )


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


def build_model(cfg: CfgNode, *, pretrained: bool = True) -> ContinuityDetector:
    """The configured detector inside the wrapper, on MODEL.DEVICE. MODEL.WEIGHTS is not read.

    Args:
        cfg: with MODEL.NUM_CLASSES set, as in a run's config.
        pretrained: if false, nothing is downloaded: for a model that a checkpoint is about to fill.
    """
    device = resolve_device(cfg.MODEL.DEVICE)
    require(cfg, "MODEL.BACKBONE", "NAME", one_of([name for name, _ in BACKBONE_REGISTRY]))
    cfg = with_values(cfg, {"MODEL.TIMM.PRETRAINED": cfg.MODEL.TIMM.PRETRAINED and pretrained})
    if cfg.MODEL.META_ARCHITECTURE == "ContinuityDetector":
        model = ContinuityDetector(cfg)
    else:
        detector = build_detector(cfg, cfg.MODEL.META_ARCHITECTURE)
        model = ContinuityDetector(detector=detector, settings=None, sources=())
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
