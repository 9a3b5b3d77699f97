"""The continuity loss in a plain PyTorch loop, on generated images. Needs torch alone.

python examples/own_loop.py
"""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from contreg_d2.continuity import AttachedRegularizer, ContinuitySettings


def generate_batch(count: int = 8) -> tuple[Tensor, list[Tensor], Tensor]:
    """Noisy 64 px surfaces with one bright 16 px defect each; their boxes; and 16×16 masks of the defects."""
    masks, boxes = torch.zeros(count, 1, 64, 64), []
    for mask, (x, y) in zip(masks, torch.randint(48, (count, 2)).tolist(), strict=True):
        mask[:, y : y + 16, x : x + 16] = 1
        boxes.append(torch.tensor([[x, y, x + 16, y + 16]]))
    return masks + 0.3 * torch.randn_like(masks), boxes, F.avg_pool2d(masks, 4)


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        OrderedDict(
            early=nn.Sequential(nn.Conv2d(1, 16, 3, stride=2, padding=1), nn.ReLU()),
            late=nn.Sequential(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
            head=nn.Conv2d(32, 1, 1),
        )
    )
    # 1. Name the layers with their channels, and give the regulariser's parameters to the optimiser.
    continuity = AttachedRegularizer(model, {"early": 16, "late": 32}, ContinuitySettings(method="diff"))
    optimizer = torch.optim.AdamW([*model.parameters(), *continuity.parameters()], lr=0.01)

    for step in range(41):
        images, boxes, masks = generate_batch()
        # 2. Record the forward pass.
        with continuity.recording():
            logits = model(images)
        # 3. Add the loss to your own.
        own_loss, continuity_loss = (
            F.binary_cross_entropy_with_logits(logits, masks),
            continuity(images, boxes),
        )
        optimizer.zero_grad()
        (own_loss + continuity_loss).backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: own loss {own_loss:.4f}, continuity loss {continuity_loss:.4f}")


if __name__ == "__main__":
    main()
