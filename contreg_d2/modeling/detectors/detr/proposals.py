"""The decoder for small data: the encoder proposes the queries, which look locally and refine their box."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from torch import Tensor, nn
from torchvision.ops import box_convert

from contreg_d2.modeling.heads.dense import DenseHead, DenseOutput, Pyramid
from contreg_d2.modeling.heads.flips import FlippedBatch
from contreg_d2.modeling.ops.boxes import box_extents, constant, duplicate_decay, iou, take

from .transformer import Decoded, DecoderLayer, LayerShape, mlp, sine_embedding, zeroed

_SIGMA = 0.8  # an IoU of 0.5 leaves 29 % of a score, whatever the power
_POOL_PER_QUERY = 5


class LocalAttention(nn.Module):
    """Deformable attention (Zhu et al., 2021): each head reads a few points of each level, near its box."""

    def __init__(self, shape: LayerShape, levels: int, points: int) -> None:
        super().__init__()
        self.layout = (shape.heads, levels, points)
        self.values = nn.Conv2d(shape.width, shape.width, 1)
        self.offsets = zeroed(nn.Linear(shape.width, shape.heads * levels * points * 2))
        self.weights = zeroed(nn.Linear(shape.width, shape.heads * levels * points))
        self.output = nn.Linear(shape.width, shape.width)
        # At first each head looks along its own ray, from near the box's centre to its edge.
        angles = torch.arange(shape.heads) * (2 * math.pi / shape.heads)
        rays = torch.stack([angles.cos(), angles.sin()], 1)[:, None, None]
        steps = torch.arange(1, points + 1)[:, None].expand(levels, points, 1)
        self.offsets.bias.data.copy_((rays / rays.abs().amax(3, keepdim=True) * steps).flatten())

    def forward(self, queries: Tensor, boxes: Tensor, maps: Sequence[Tensor]) -> Tensor:
        """`boxes` is B×Q×4: centre and size, as shares of the maps."""
        heads, levels, points = self.layout
        count, width = queries.shape[1:]
        offsets = self.offsets(queries).unflatten(2, (heads, levels * points, 2)) / (2 * points)
        spots = boxes[:, :, None, None, :2] + offsets * boxes[:, :, None, None, 2:]
        grids = (2 * spots - 1).transpose(1, 2).reshape(-1, count, levels, points, 2)
        samples = [
            F.grid_sample(
                self.values(level).reshape(-1, width // heads, *level.shape[2:]).float(),
                grids[:, :, index],
                align_corners=False,
            )
            for index, level in enumerate(maps)
        ]
        weights = self.weights(queries).unflatten(2, (heads, levels * points)).softmax(3)
        mixed = (torch.cat(samples, 3) * weights.transpose(1, 2).reshape(-1, 1, count, levels * points)).sum(
            3
        )
        return self.output(mixed.reshape(-1, width, count).transpose(1, 2))


class ProposedQueryDecoder(nn.Module):
    """A dense head, trained one-to-many, proposes boxes and logits. Each layer corrects both.

    Args:
        vote: if above 0, a query starts from the mean, by score, of the proposals that overlap it by more.
        duplicate_power: that of the IoU by which a proposal's score falls for overlapping a better one.
        proposal_share: the share of a predicted logit that is the proposal's own, and not the last layer's.
    """

    def __init__(
        self,
        *,
        sources: Sequence[ShapeSpec],
        shape: LayerShape,
        layers: int,
        queries: int,
        points: int,
        num_classes: int,
        outputs: int,
        assignment: str = "centre",
        vote: float = 0.0,
        duplicate_power: float = 2.0,
        proposal_share: float = 0.0,
    ) -> None:
        super().__init__()
        width = shape.width
        self.query_count, self.vote = queries, vote
        self.duplicate_power, self.proposal_share = duplicate_power, proposal_share
        self.pyramid = Pyramid(sources, width)
        self.proposer = DenseHead(
            [width] * len(sources), [source.stride for source in sources], num_classes, assignment
        )
        self.content = nn.Sequential(nn.Linear(width + num_classes, width), nn.LayerNorm(width))
        self.position = mlp(2 * width, width, width)
        self.layers = nn.ModuleList(
            DecoderLayer(shape, LocalAttention(shape, len(sources), points)) for _ in range(layers)
        )
        self.classifier = zeroed(nn.Linear(width, outputs))
        self.regressor = nn.Sequential(mlp(width, width), nn.ReLU(), zeroed(nn.Linear(width, 4)))

    def propose(self, maps: Sequence[Tensor]) -> tuple[list[Tensor], DenseOutput]:
        """The pyramid's levels, and what the dense head finds on them."""
        levels = list(self.pyramid(maps).values())
        return levels, self.proposer(levels)

    def forward(
        self, levels: Sequence[Tensor], proposals: DenseOutput, flips: FlippedBatch, sizes: Tensor
    ) -> Decoded:
        """All views of an image get the same queries, so that their answers can be averaged one by one."""
        chosen, starts, scores = self._choose(proposals, flips, sizes)
        cells = flips.cells.gather(1, flips.repeated(chosen))
        refined = self._refine(levels, cells, flips.mirrored(flips.repeated(starts)), flips.repeated(scores))
        logits, corners = (
            torch.stack([flips.by_view(layer).mean(0) for layer in layers])
            for layers in (refined[0], map(flips.mirrored, refined[1]))
        )
        return Decoded(logits, box_convert(corners, "xyxy", "cxcywh") / box_extents(sizes), proposals)

    def _refine(
        self, levels: Sequence[Tensor], cells: Tensor, corners: Tensor, scores: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The logits and the corners after each layer."""
        stride = self.proposer.strides[0]
        canvas = constant([levels[0].shape[3] * stride, levels[0].shape[2] * stride] * 2, corners)
        boxes = box_convert(corners, "xyxy", "cxcywh") / canvas
        features = take(torch.cat([level.flatten(2) for level in levels], 2).transpose(1, 2), cells)
        x = self.content(torch.cat([features, scores], 2))
        # A softmax's extra output, for no object, starts from a logit of 0.
        prior = F.pad(scores.logit(1e-6), (0, self.classifier.out_features - scores.shape[2]))
        # The layers learn from images that the proposer knows by heart, so on new ones they are too sure.
        trust = 1.0 if self.training else 1 - self.proposal_share
        all_logits, all_corners = [], []
        for layer in self.layers:
            x = layer(x, self.position(sine_embedding(boxes, x.shape[2] // 2)), boxes, levels)
            change = self.regressor(x).float() / 10
            refined = torch.cat(
                [boxes[..., :2] + change[..., :2] * boxes[..., 2:], boxes[..., 2:] * change[..., 2:].exp()], 2
            )
            all_logits.append(prior + trust * self.classifier(x))
            all_corners.append(box_convert(refined * canvas, "cxcywh", "xyxy"))
            boxes = refined.detach()
        return all_logits, all_corners

    @torch.no_grad()
    def _choose(self, proposals: DenseOutput, flips: FlippedBatch, sizes: Tensor) -> tuple[Tensor, ...]:
        """B×Q cells, their corners, and their scores, which are lowered for overlapping a better one.

        Matching one-to-one gives near copies opposite targets. A decoder that had to tell them apart unaided
        would need far more steps than a small data set gets.
        """
        corners, scores = flips.mean(proposals)
        cell_starts = proposals.anchors - proposals.strides / 2
        valid = (cell_starts[:, 0] < sizes[:, 1:]) & (cell_starts[:, 1] < sizes[:, :1])
        best, pool = (scores.amax(2) * valid).topk(min(_POOL_PER_QUERY * self.query_count, scores.shape[1]))
        boxes = take(corners, pool)
        overlaps = iou(boxes[:, :, None], boxes[:, None])
        distinctness = duplicate_decay((2 * overlaps) ** (self.duplicate_power / 2), _SIGMA)
        ranks = (best * distinctness).topk(min(self.query_count, pool.shape[1])).indices
        chosen, starts = pool.gather(1, ranks), take(boxes, ranks)
        if self.vote:
            weights = ((take(overlaps, ranks) > self.vote) * best[:, None])[..., None]
            # No matrix product, which mixed precision would round to whole pixels.
            moves = (weights * (boxes[:, None] - starts[:, :, None])).sum(2)
            starts = starts + moves / weights.sum(2).clamp(min=1e-12)
        return chosen, starts, take(scores, chosen) * distinctness.gather(1, ranks)[..., None]
