"""DETR as a Detectron2 meta-architecture. Its keys are under MODEL.DETR."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import META_ARCH_REGISTRY, Backbone
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import Tensor
from torchvision.ops import box_convert

from contreg_d2.data.dataset.advice import Advice
from contreg_d2.errors import UserError
from contreg_d2.modeling.detector import Detector, FeatureMap, InputSpec, named_outputs
from contreg_d2.modeling.heads.dense import adapt_head, assignment_of, inherit_head
from contreg_d2.modeling.heads.dense_loss import dense_losses
from contreg_d2.modeling.heads.flips import DensePass, FlippedBatch, Views, adapt_flips, views_of
from contreg_d2.modeling.heads.masks import MaskHead, build_backbone_for_masks, build_mask_head, mask_losses
from contreg_d2.modeling.ops.boxes import PaddedTargets, box_extents
from contreg_d2.modeling.weights.hub import note_download
from contreg_d2.schema.values import BELOW_ONE, NOT_NEGATIVE, POSITIVE, SHARE, Rule, one_of, require

from .criterion import CRITERION_REGISTRY, SetCriterion, check_criterion_keys
from .pretrained import load_transformers_weights
from .proposals import ProposedQueryDecoder
from .transformer import Decoded, Encoder, LayerShape, LearnedQueryDecoder

logger = logging.getLogger(__name__)


@META_ARCH_REGISTRY.register()
class Detr(Detector):
    """The encoder runs on the last of `in_features`. The decoder gets its output after the others."""

    resizable = ("decoder.queries",)
    learns_masks = True

    @staticmethod
    def add_config(cfg: CfgNode) -> None:
        """The defaults are the original DETR."""
        detr = cfg.MODEL.DETR = CfgNode()
        detr.IN_FEATURES = ["res5"]
        detr.NUM_QUERIES = 100  # 0: from the data
        detr.HIDDEN_DIM = 256
        detr.NUM_HEADS = 8
        detr.FEEDFORWARD_DIM = 2048
        detr.ENCODER_LAYERS = 6
        detr.DECODER_LAYERS = 6
        detr.DROPOUT = 0.1
        detr.AUXILIARY_LOSSES = True
        detr.MATCHER = "HungarianMatcher"
        detr.COST_WEIGHTS = []  # those of the loss
        detr.CRITERION = "SetCriterion"
        detr.CLASS_WEIGHT = 1.0
        detr.L1_WEIGHT = 5.0
        detr.GIOU_WEIGHT = 2.0
        detr.NO_OBJECT_WEIGHT = 0.1
        detr.CLASS_LOSS = "softmax"
        detr.QUERIES = "learned"
        detr.SAMPLING_POINTS = 4
        detr.DENSE_WEIGHT = 1.0
        detr.VOTE_IOU = 0.0
        detr.DUPLICATE_POWER = 2.0
        detr.PROPOSAL_SHARE = 0.0
        detr.FLIP_AVERAGING = "off"

    @staticmethod
    def check_config(cfg: CfgNode) -> None:
        group, heads = "MODEL.DETR", cfg.MODEL.DETR.NUM_HEADS
        require(cfg, group, "HIDDEN_DIM NUM_HEADS FEEDFORWARD_DIM DECODER_LAYERS", POSITIVE)
        require(cfg, group, "SAMPLING_POINTS NO_OBJECT_WEIGHT DUPLICATE_POWER", POSITIVE)
        require(cfg, group, "NUM_QUERIES ENCODER_LAYERS", NOT_NEGATIVE)
        require(cfg, group, "CLASS_WEIGHT L1_WEIGHT GIOU_WEIGHT DENSE_WEIGHT", NOT_NEGATIVE)
        require(cfg, group, "DROPOUT", BELOW_ONE)
        require(cfg, group, "CLASS_LOSS", one_of(["softmax", "iou_aware"]))
        require(cfg, group, "QUERIES", one_of(["learned", "proposed"]))
        require(cfg, group, "VOTE_IOU PROPOSAL_SHARE", SHARE)
        require(cfg, group, "FLIP_AVERAGING", one_of(["auto", "on", "off"]))
        width = Rule(f"a multiple of 8 and of {group}.NUM_HEADS", lambda v: v % 8 == 0 and v % heads == 0)
        require(cfg, group, "HIDDEN_DIM", width)
        if cfg.MODEL.MASK_ON and cfg.MODEL.DETR.QUERIES != "proposed":
            raise UserError(
                "MODEL.MASK_ON: learned queries have no fine map for masks; use a fast_detr config"
            )
        if cfg.MODEL.DETR.FLIP_AVERAGING == "on" and cfg.MODEL.DETR.QUERIES != "proposed":
            raise UserError("MODEL.DETR.FLIP_AVERAGING averages proposals, which learned queries lack")
        check_criterion_keys(cfg)

    @staticmethod
    def inherit_config(cfg: CfgNode, earlier: CfgNode) -> None:
        """Take the levels and the assignment of the checkpoint to start from."""
        with _reading_every_level(cfg):
            inherit_head(cfg, earlier)

    @staticmethod
    def adapt_config(cfg: CfgNode, advice: Advice) -> None:
        """Fill in the levels, the flips and the number of queries, and warn if the queries are too few."""
        with _reading_every_level(cfg):
            adapt_head(cfg, advice)
        note_download(cfg, cfg.MODEL.WEIGHTS)
        keys = cfg.MODEL.DETR
        if keys.QUERIES == "proposed":
            adapt_flips(keys, cfg, advice)
        keys.NUM_QUERIES = keys.NUM_QUERIES or advice.queries
        if advice.most_boxes > keys.NUM_QUERIES:
            logger.warning(
                f"An input has {advice.most_boxes} boxes, but MODEL.DETR.NUM_QUERIES is {keys.NUM_QUERIES}."
            )

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        in_features: Sequence[str],
        encoder: Encoder,
        decoder: LearnedQueryDecoder | ProposedQueryDecoder,
        criterion: SetCriterion,
        auxiliary_losses: bool,
        dense_weight: float,
        input_spec: InputSpec,
        mask_head: MaskHead | None = None,
        views: Views = (),
    ) -> None:
        super().__init__(input_spec)
        self.backbone, self.encoder, self.decoder, self.mask_head = backbone, encoder, decoder, mask_head
        self.in_features, self.views = list(in_features), views
        self.criterion = criterion
        self.auxiliary_losses = auxiliary_losses
        self.dense_weight = dense_weight

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        keys, backbone = cfg.MODEL.DETR, build_backbone_for_masks(cfg)[0]
        if not keys.NUM_QUERIES:
            raise UserError("MODEL.DETR.NUM_QUERIES is 0: set it, or use the config.yaml in a run's folder")
        offered = backbone.output_shape()
        if not keys.IN_FEATURES or not set(keys.IN_FEATURES) <= set(offered):
            raise UserError(
                f"MODEL.DETR.IN_FEATURES must be among {', '.join(offered)}, not {keys.IN_FEATURES}"
            )
        *finer, coarsest = (offered[name] for name in keys.IN_FEATURES)
        shape = LayerShape(keys.HIDDEN_DIM, keys.NUM_HEADS, keys.FEEDFORWARD_DIM, keys.DROPOUT)
        criterion = CRITERION_REGISTRY.get(keys.CRITERION)(cfg)
        common = {
            "shape": shape,
            "layers": keys.DECODER_LAYERS,
            "queries": keys.NUM_QUERIES,
            "outputs": cfg.MODEL.NUM_CLASSES + (not criterion.iou_aware),
        }
        decoder: LearnedQueryDecoder | ProposedQueryDecoder
        mask_head = None
        if keys.QUERIES == "proposed":
            sources = [*finer, ShapeSpec(channels=shape.width, stride=coarsest.stride)]
            decoder = ProposedQueryDecoder(
                sources=sources,
                points=keys.SAMPLING_POINTS,
                num_classes=cfg.MODEL.NUM_CLASSES,
                assignment=assignment_of(cfg),
                vote=keys.VOTE_IOU,
                duplicate_power=keys.DUPLICATE_POWER,
                proposal_share=keys.PROPOSAL_SHARE,
                **common,
            )
            mask_head = build_mask_head(cfg, backbone, decoder.pyramid)
        elif finer:
            raise UserError(
                "MODEL.DETR.IN_FEATURES: learned queries read one map; set QUERIES proposed for more"
            )
        else:
            decoder = LearnedQueryDecoder(stride=coarsest.stride, **common)
        return {
            "backbone": backbone,
            "in_features": keys.IN_FEATURES,
            "encoder": Encoder(coarsest, shape, keys.ENCODER_LAYERS),
            "decoder": decoder,
            "mask_head": mask_head,
            "views": views_of(keys, cfg),
            "criterion": criterion,
            "auxiliary_losses": keys.AUXILIARY_LOSSES,
            "dense_weight": keys.DENSE_WEIGHT,
            "input_spec": InputSpec.from_config(cfg),
        }

    def feature_maps(self) -> dict[str, FeatureMap]:
        maps = named_outputs(self.backbone)
        maps["encoder"] = FeatureMap(self.encoder, self.encoder.width, self.encoder.stride)
        return maps | (named_outputs(self.decoder.pyramid) if hasattr(self.decoder, "pyramid") else {})

    def load_pretrained(self, source: str) -> None:
        # No published DETR has the decoder of proposed queries.
        self.load_parts(source, [] if isinstance(self.decoder, LearnedQueryDecoder) else ["backbone"])

    def load_parts(self, source: str, parts: Sequence[str]) -> None:
        """`load_pretrained` for MODEL.WEIGHTS_PARTS."""
        load_transformers_weights(self, source, parts)

    def decode(self, images: Tensor, sizes: Tensor, views: Views = ()) -> Decoded:
        """With `views`, each proposal and each query is a mean over those flips too."""
        decoder = self.decoder
        if isinstance(decoder, LearnedQueryDecoder):
            return decoder(self.encoder(self.backbone(images)[self.in_features[0]], sizes), sizes)

        def propose(images: Tensor, sizes: Tensor) -> DensePass:
            maps = self.backbone(images)
            *finer, coarsest = (maps[name] for name in self.in_features)
            return DensePass(maps, *decoder.propose([*finer, self.encoder(coarsest, sizes)]))

        flips = FlippedBatch(images, sizes, decoder.proposer.strides, views)
        maps, levels, proposals = flips.run(propose)
        masks = None if self.mask_head is None else self.mask_head(maps, flips.plain(levels))
        return decoder(levels, proposals, flips, sizes)._replace(masks=masks)

    def losses(self, images: Tensor, sizes: Tensor, targets: list[Instances]) -> dict[str, Tensor]:
        decoded, truth = self.decode(images, sizes), PaddedTargets.of(targets)
        first = 0 if self.auxiliary_losses else -1
        relative = truth._replace(boxes=truth.boxes / box_extents(sizes))
        losses = self.criterion(decoded.logits[first:], decoded.boxes[first:], relative)
        if decoded.proposals is not None:
            scale = self.dense_weight / (len(targets) * comm.get_world_size())
            for name, loss in dense_losses(decoded.proposals, targets).items():
                losses[name.replace("loss_", "loss_proposal_")] = scale * loss
        if decoded.masks is not None:
            losses |= mask_losses(decoded.masks, images.shape[2:], targets)
        return losses

    def candidates(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        decoded = self.decode(images, sizes, self.views)
        scores = self.criterion.scores(decoded.logits[-1])
        if not self.criterion.iou_aware:
            # As in the original, a query stands for its best class only.
            scores = torch.where(scores == scores.amax(2, keepdim=True), scores, 0.0)
        found = box_convert(decoded.boxes[-1], "cxcywh", "xyxy") * box_extents(sizes), scores
        return found if decoded.masks is None else (*found, decoded.masks)


@contextmanager
def _reading_every_level(cfg: CfgNode) -> Iterator[None]:
    """The levels may change in the block only if proposed queries read them all, and go on doing so."""
    keys, timm = cfg.MODEL.DETR, cfg.MODEL.TIMM
    follows = keys.QUERIES == "proposed" and list(keys.IN_FEATURES) == list(timm.OUT_FEATURES)
    if not follows:
        cfg.MODEL.DENSE_HEAD.LEVELS = "given"
    yield
    if follows:
        keys.IN_FEATURES = list(timm.OUT_FEATURES)
