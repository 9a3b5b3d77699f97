"""One adapter for the DETR relatives of transformers, under MODEL.TRANSFORMERS. Each keeps its own loss."""

import logging
from operator import itemgetter
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import Tensor, nn
from torchvision.ops import box_convert

from contreg_d2.data.dataset.advice import Advice
from contreg_d2.errors import UserError
from contreg_d2.modeling.backbones import TimmBackbone, adapt_to_timm, build_timm_backbone
from contreg_d2.modeling.detector import (
    Detector,
    FeatureMap,
    InputSpec,
    mean_over_ranks,
    named_outputs,
    padding_mask,
)
from contreg_d2.modeling.ops.boxes import constant
from contreg_d2.modeling.weights.foreign import load_same_architecture
from contreg_d2.modeling.weights.hub import note_download
from contreg_d2.schema.values import BELOW_ONE, POSITIVE, Rule, one_of, require

from .network import build_network, in_class_head, read_transformers_weights, require_transformers

logger = logging.getLogger(__name__)


@META_ARCH_REGISTRY.register()
class TransformersDetr(Detector):
    """Offers the backbone's maps, and each level of the encoder's output as encoder3, encoder4 and so on."""

    exportable = False
    resizable = ("network.model.query_position_embeddings.weight",)

    @staticmethod
    def add_config(cfg: CfgNode) -> None:
        """The defaults are the published Deformable DETR."""
        keys = cfg.MODEL.TRANSFORMERS = CfgNode()
        keys.TYPE = "deformable_detr"
        keys.NUM_QUERIES = 300
        keys.HIDDEN_DIM = 256
        keys.NUM_HEADS = 8
        keys.FEEDFORWARD_DIM = 1024
        keys.ENCODER_LAYERS = 6
        keys.DECODER_LAYERS = 6
        keys.DROPOUT = 0.1
        keys.AUXILIARY_LOSSES = True

    @staticmethod
    def check_config(cfg: CfgNode) -> None:
        group, keys = "MODEL.TRANSFORMERS", cfg.MODEL.TRANSFORMERS
        require(cfg, group, "TYPE", one_of(["deformable_detr", "conditional_detr", "rt_detr"]))
        require(cfg, group, "NUM_QUERIES NUM_HEADS FEEDFORWARD_DIM ENCODER_LAYERS DECODER_LAYERS", POSITIVE)
        if keys.TYPE != "rt_detr":  # the others cannot be built, or leave parameters unused, with one layer
            require(cfg, group, "DECODER_LAYERS", Rule("2 or more", lambda layers: layers > 1))
        require(cfg, group, "DROPOUT", BELOW_ONE)
        width = Rule(
            f"at least 64, and a multiple of 32 and of {group}.NUM_HEADS",
            lambda value: value >= 64 and value % 32 == 0 and value % keys.NUM_HEADS == 0,
        )
        require(cfg, group, "HIDDEN_DIM", width)

    @staticmethod
    def adapt_config(cfg: CfgNode, advice: Advice) -> None:
        """Give the backbone its normalisation, and warn if the queries are too few."""
        adapt_to_timm(cfg)
        note_download(cfg, cfg.MODEL.WEIGHTS)
        if advice.most_boxes > (queries := cfg.MODEL.TRANSFORMERS.NUM_QUERIES):
            logger.warning(
                f"An input has {advice.most_boxes} boxes, but MODEL.TRANSFORMERS.NUM_QUERIES is {queries}."
            )

    @configurable
    def __init__(self, *, network: Any, input_spec: InputSpec) -> None:
        super().__init__(input_spec)
        self.network = network
        self.encoder_levels = nn.Identity()  # the encoder's output passes through as maps, for hooks to read
        self._type = network.config.model_type
        strides = [shape.stride for shape in self.backbone.output_shape().values()]
        self._strides = {
            "deformable_detr": [*strides, 2 * strides[-1]],
            "conditional_detr": strides[-1:],
            "rt_detr": strides,
        }[self._type]
        self.train()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        require_transformers()
        backbone = build_timm_backbone(cfg, ShapeSpec(channels=3))
        return {
            "network": build_network(cfg.MODEL.TRANSFORMERS, backbone, cfg.MODEL.NUM_CLASSES),
            "input_spec": InputSpec.from_config(cfg),
        }

    @property
    def backbone(self) -> TimmBackbone:
        return self.network.model.backbone.timm

    def feature_maps(self) -> dict[str, FeatureMap]:
        width = self.network.config.d_model
        return named_outputs(self.backbone) | {
            f"encoder{stride.bit_length() - 1}": FeatureMap(self.encoder_levels, width, stride, itemgetter(i))
            for i, stride in enumerate(self._strides)
        }

    def losses(self, images: Tensor, sizes: Tensor, targets: list[Instances]) -> dict[str, Tensor]:
        labels = [
            {"class_labels": t.gt_classes, "boxes": box_convert(t.gt_boxes.tensor / extent, "xyxy", "cxcywh")}
            for t, extent in zip(targets, self._extents(images, sizes), strict=True)
        ]
        terms = self._run(images, sizes, labels).loss_dict
        settings = self.network.config
        if self._type == "rt_detr":  # it reports its terms already weighted
            kinds = {"cls": ("loss_vfl", 1), "l1": ("loss_bbox", 1), "giou": ("loss_giou", 1)}
        else:
            l1, giou = settings.bbox_loss_coefficient, settings.giou_loss_coefficient
            kinds = {"cls": ("loss_ce", 1), "l1": ("loss_bbox", l1), "giou": ("loss_giou", giou)}
        # The package divides by the boxes of this process alone.
        count = constant(sum(len(target) for target in targets), sizes).float()
        share = count.clamp(min=1) / mean_over_ranks(count).clamp(min=1 / comm.get_world_size())
        # Summed over the decoder layers and denoising groups, whose number varies with the batch.
        losses = {
            f"loss_{name}": share
            * weight
            * sum(term for key, term in terms.items() if key.startswith(prefix))
            for name, (prefix, weight) in kinds.items()
        }
        if self._type == "rt_detr":
            # A batch without boxes has nothing to denoise, but every process must give every gradient.
            losses["loss_cls"] = (
                losses["loss_cls"] + 0 * self.network.model.denoising_class_embed.weight.sum()
            )
        return losses

    def candidates(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        output = self._run(images, sizes, labels=None)
        corners = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy")
        return corners * self._extents(images, sizes)[:, None], output.logits.float().sigmoid()

    def _extents(self, images: Tensor, sizes: Tensor) -> Tensor:
        """B×4: the pixels that a box coordinate of 1 stands for. RT-DETR takes no notice of padding."""
        if self._type == "rt_detr":
            sizes = constant(images.shape[2:], sizes).expand_as(sizes)
        return sizes.flip(1).repeat(1, 2)

    def _run(self, images: Tensor, sizes: Tensor, labels: list[dict[str, Tensor]] | None) -> Any:
        height, width = images.shape[2:]
        grids = [(-(-height // stride), -(-width // stride)) for stride in self._strides]
        cells = [rows * columns for rows, columns in grids]
        if self._type == "rt_detr" and self.network.config.num_queries > sum(cells):
            raise UserError(
                f"MODEL.TRANSFORMERS.NUM_QUERIES must be at most {sum(cells)}, the number of cells "
                f"that RT-DETR can choose from at {width}×{height} pixels"
            )
        output = self.network(images, pixel_mask=padding_mask(sizes, height, width, stride=1), labels=labels)
        levels = output.encoder_last_hidden_state
        if isinstance(levels, Tensor):
            parts = levels.transpose(1, 2).split(cells, dim=2)
            levels = [part.unflatten(2, grid) for part, grid in zip(parts, grids, strict=True)]
        self.encoder_levels(levels)
        return output

    def load_pretrained(self, source: str) -> None:
        load_same_architecture(
            self.network,
            read_transformers_weights(source, self.network),
            source,
            in_class_head=in_class_head,
            advice="MODEL.TRANSFORMERS and MODEL.TIMM must match it, and its backbone must be timm's.",
        )
