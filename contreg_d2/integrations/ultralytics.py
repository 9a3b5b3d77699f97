"""Adds the regulariser to Ultralytics' own detection trainer. Needs no Detectron2.

    YOLO("yolo11n.pt").train(data="data.yaml", trainer=continuity_trainer(ContinuitySettings()))

The regulariser lives in the loss, which Ultralytics leaves out of its checkpoints.
"""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from contreg_d2.continuity import ContinuityRegularizer, ContinuitySettings
from contreg_d2.errors import UserError
from contreg_d2.files import replacing, require_version

_STATE_FILE = "continuity.pt"  # beside last.pt; only resuming reads it
_STATE_VERSION = 1
_MAX_GRADIENT_NORM = 10.0  # what Ultralytics allows the detector


def continuity_trainer(settings: ContinuitySettings) -> type:
    """A class for `YOLO.train(trainer=...)` that regularises the inputs of the detection head."""
    if importlib.util.find_spec("ultralytics") is None:
        raise UserError('this needs the ultralytics package. Install it with: pip install "contreg_d2[yolo]"')
    from ultralytics.models.yolo.detect import DetectionTrainer
    from ultralytics.utils.torch_utils import unwrap_model

    class ContinuityTrainer(DetectionTrainer):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            if self.args.task != "detect" or getattr(self.args, "distill_model", None):
                raise UserError("continuity_trainer is for detection models, without distillation")

        def build_optimizer(self, model: nn.Module, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
            optimizer = super().build_optimizer(model, *args, **kwargs)
            self.regularizer = _regularizer_for(unwrap_model(model).model[-1], settings).to(self.device)
            parameters = list(self.regularizer.parameters())
            # Like the norms: the ordinary rate and warm-up, and no weight decay.
            norms = [group for group in optimizer.param_groups if group["param_group"] == "bn"][-1]
            optimizer.add_param_group({**norms, "params": parameters})

            def clip(*_: Any) -> None:
                nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)

            if parameters:
                optimizer.register_step_pre_hook(clip)
            return optimizer

        def _setup_train(self) -> None:
            super()._setup_train()
            if self.resume:
                _load_state(self.regularizer, Path(self.args.resume).with_name(_STATE_FILE))
            shared: nn.Module = self.regularizer
            if self.world_size > 1 and any(p.requires_grad for p in shared.parameters()):
                shared = nn.parallel.DistributedDataParallel(shared)
            for model, regularizer in ((unwrap_model(self.model), shared), (self.ema.ema, self.regularizer)):
                own = getattr(model, "criterion", None) or model.init_criterion()
                model.criterion = _RegularizedLoss(own, regularizer)

        def preprocess_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
            self.regularizer.progress = min(self.epoch / self.epochs, 1.0)
            return super().preprocess_batch(batch)

        def save_model(self) -> bool:
            with replacing(self.last.with_name(_STATE_FILE)) as stream:
                torch.save({"version": _STATE_VERSION, "regularizer": self.regularizer.state_dict()}, stream)
            return super().save_model()

    return ContinuityTrainer


class _RegularizedLoss:
    """Ultralytics' loss with one more term, which its log calls cont_loss."""

    def __init__(self, own: Any, regularizer: nn.Module) -> None:
        self.own, self.regularizer = own, regularizer

    def __call__(self, predictions: Any, batch: dict[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        terms, logged = self.own(predictions, batch)
        raw = predictions[1] if isinstance(predictions, tuple) else predictions  # a tuple in validation
        maps = {str(level): x for level, x in enumerate(raw.get("one2many", raw)["feats"])}
        images = batch["img"]
        loss = torch.stack([*self.regularizer(maps, images, _pixel_corners(batch)).values()]).sum()
        # Ultralytics multiplies its own terms by the batch size.
        return torch.cat([terms, len(images) * loss[None]]), {**logged, "cont_loss": loss.detach()}

    def update(self) -> None:
        """Called after each epoch; two-headed models shift their weight from one head to the other."""
        if hasattr(self.own, "update"):
            self.own.update()


def _regularizer_for(head: Any, settings: ContinuitySettings) -> ContinuityRegularizer:
    channels = {str(level): branch[0].conv.in_channels for level, branch in enumerate(head.cv2)}
    return ContinuityRegularizer(channels, settings)


def _pixel_corners(batch: dict[str, Any]) -> list[Tensor]:
    images = batch["img"]
    centres, sizes = batch["bboxes"].float().split(2, dim=1)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1)
    corners = corners * corners.new_tensor([images.shape[3], images.shape[2]] * 2)
    return [corners[batch["batch_idx"] == index] for index in range(len(images))]


def _load_state(regularizer: ContinuityRegularizer, path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path}: missing, and resuming needs it beside the checkpoint")
    state = torch.load(path, map_location="cpu", weights_only=True)
    require_version(state.get("version"), _STATE_VERSION, path)
    regularizer.load_state_dict(state["regularizer"])
