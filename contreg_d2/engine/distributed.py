"""Joining the other processes of a run that torchrun started."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from contreg_d2.errors import UserError
from contreg_d2.modeling.build import resolve_device


@contextmanager
def process_group(device_name: str) -> Iterator[None]:
    """NCCL on GPUs and Gloo on CPUs. Does nothing in a process that runs alone."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    on_gpu = resolve_device(device_name).type == "cuda"
    if on_gpu:
        local_rank = int(os.environ["LOCAL_RANK"])
        if local_rank >= torch.cuda.device_count():
            raise UserError(
                f"there are more processes than the {torch.cuda.device_count()} GPUs of this machine"
            )
        torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    if dist.get_rank():
        logging.getLogger("contreg_d2").setLevel(logging.ERROR)
        logging.getLogger("detectron2").setLevel(logging.ERROR)
    try:
        yield
    finally:
        dist.destroy_process_group()
