"""What scores a patch: a memory of normal patches, and a probe that learns from whatever labels there are.

MODEL.SURFACE.COMPONENTS names classes in SURFACE_REGISTRY. Each is a module that is built as
`cls(cfg, width)`, learns in `fit(patches)`, and maps …×width features to … scores, higher for a defect.
"""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from .patches import Patches

SURFACE_REGISTRY = Registry("SURFACE")

_AT_ONCE = 4096  # patches
_CANDIDATES, _ROUNDS = 60_000, 16
_HIDDEN, _STEPS = 128, 300
_BATCH = 128  # of defective patches; each step has as many hard normal ones, and twice as many at random
_FROM_A_BAG = 8


@SURFACE_REGISTRY.register()
class Memory(nn.Module):
    """A patch's score is its cosine distance from the nearest of MODEL.SURFACE.MEMORY_SIZE normal patches."""

    patches: Tensor

    def __init__(self, cfg: CfgNode, width: int) -> None:
        super().__init__()
        self.register_buffer("patches", torch.zeros(cfg.MODEL.SURFACE.MEMORY_SIZE, width))

    def fit(self, patches: Patches) -> None:
        """Draw in rounds, favouring what is far from those drawn so far, so that rare looks get a place."""
        candidates = patches.normal[torch.randperm(len(patches.normal))[:_CANDIDATES]]
        nearest = torch.full((len(candidates),), 2.0, device=candidates.device)
        for rows in self.patches.chunk(_ROUNDS):
            new = candidates[torch.multinomial(nearest**2 + 1e-12, len(rows), len(rows) > len(candidates))]
            rows.copy_(new)
            nearest = nearest.minimum(_distances(candidates, new).clamp(min=0))

    def forward(self, features: Tensor) -> Tensor:
        return 1 - (features @ self.patches.T).amax(-1)


def _distances(features: Tensor, others: Tensor) -> Tensor:
    return 1 - torch.cat([(chunk @ others.T).amax(1) for chunk in features.split(_AT_ONCE)]).float()


@SURFACE_REGISTRY.register()
class Probe(nn.Module):
    """A small network whose score is the logit of a patch being defective."""

    mean: Tensor
    spread: Tensor

    def __init__(self, cfg: CfgNode, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.hidden, self.last = nn.Linear(width, _HIDDEN), nn.Linear(_HIDDEN, 1)

    def fit(self, patches: Patches) -> None:
        """Of an image without boxes, the least normal patches count as defective, and then its own choice."""
        sample = _draw(patches.normal, _AT_ONCE)
        self.mean.copy_(sample.float().mean(0))
        self.spread.copy_(sample.float().std(0) + 1e-3)
        normal = torch.cat([patches.normal, patches.beside])
        for score in (lambda bag: _distances(bag, sample), self)[: 1 + bool(patches.bags)]:
            chosen = (bag[score(bag).topk(min(_FROM_A_BAG, len(bag))).indices] for bag in patches.bags)
            labelled = torch.cat([patches.defective, *(_draw(own, 32) for own in chosen)])
            count = len(labelled) // 2 or len(patches.spoilt)
            self._learn(torch.cat([labelled, _draw(patches.spoilt, count)]), normal)

    def _learn(self, defective: Tensor, normal: Tensor) -> None:
        self.hidden.reset_parameters()
        self.last.reset_parameters()
        optimizer = torch.optim.AdamW(self.parameters(), 2e-3, weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
        truth, hard = (torch.arange(4 * _BATCH, device=normal.device) < _BATCH).float(), normal
        for step in range(_STEPS):
            if step and step % (_STEPS // 3) == 0:  # one false patch in a thousand stops most parts
                pool = _draw(normal, 30_000)
                hard = pool[torch.cat([*map(self, pool.split(_AT_ONCE))]).topk(1000).indices]
            batch = torch.cat([_draw(defective, _BATCH), _draw(hard, _BATCH), _draw(normal, 2 * _BATCH)])
            with torch.enable_grad():
                F.binary_cross_entropy_with_logits(self(batch, dropout=0.2), truth).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    def forward(self, features: Tensor, dropout: float = 0.0) -> Tensor:
        inputs = F.dropout((features - self.mean) / self.spread, dropout, training=bool(dropout))
        return self.last(F.gelu(self.hidden(inputs)))[..., 0]


def _draw(features: Tensor, count: int) -> Tensor:
    return features[torch.randint(len(features), (count,))]
