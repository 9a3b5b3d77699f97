"""Saves each detector's gradients for this process's share of one batch. test_distributed.py runs it."""

import sys

import torch
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from contreg_d2.engine.processes import process_group
from contreg_d2.errors import UserError
from contreg_d2.modeling.collapse import Measurement
from contreg_d2.modeling.devices import training_device
from tests.modeling.shipped import image_with, small_model, take_statistics

FAMILIES = ("detr", "fast_detr", "dense", "yolo11", "yolov10", "mamba_yolo", "deformable_detr")


def gradients(family):
    # The second rank gets no boxes.
    batch = [
        image_with([(4, 6, 38, 40), (30, 20, 60, 58)], [0, 1]),
        image_with([], [], seed=1),
        image_with([(10, 8, 52, 44)], [1], seed=2),
        image_with([], [], seed=3),
    ]
    model = small_model(family, "mc", overrides=["MODEL.TIMM.DROP_PATH", 0.0])  # each rank draws its own
    take_statistics(model, lambda: model(batch))
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.eval()
    shared = torch.nn.parallel.DistributedDataParallel(model) if comm.get_world_size() > 1 else model
    with EventStorage():
        measurement = Measurement(model)
        sum(shared(batch[comm.get_rank() :: comm.get_world_size()]).values()).backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    return found | {"collapse": torch.tensor([*measurement.figures().values()])}


if __name__ == "__main__":
    with process_group("cpu"):
        found = {family: gradients(family) for family in FAMILIES}
        try:
            training_device("cuda:1")
        except UserError as error:
            found["refusal"] = str(error)
        if comm.is_main_process():
            torch.save(found, sys.argv[1])
