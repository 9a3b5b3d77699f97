"""The processes of one run: starting them on this machine, and joining those that were started."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, start_processes

from contreg_d2.errors import UserError
from contreg_d2.modeling.devices import resolve_device

from .signals import STOPPED, ignoring_warnings, on_stop_signal

_RENDEZVOUS = "CONTREG_RENDEZVOUS"  # where the processes of `launch` find each other
_SECONDS_TO_FOLLOW = 30  # for the other processes, once one has failed or stopped


def launch(main: Callable[[], int], processes: int) -> int:
    """Call `main`, which returns an exit status, in so many processes. Returns the first that is not 0.

    torchrun would die of a scheduler's warning, and ends a stopped or refused run with a traceback.
    """
    threads = max(torch.get_num_threads() // processes, 1)
    with tempfile.TemporaryDirectory() as scratch:
        rendezvous = Path(scratch, "rendezvous").as_uri()
        with ignoring_warnings():
            ranks = start_processes(_run_rank, (main, processes, threads, rendezvous), processes, join=False)
        stopping = False

        def stop() -> None:
            nonlocal stopping
            stopping = True
            for process in ranks.processes:
                process.terminate()

        try:
            with on_stop_signal(stop):
                while not ranks.join(grace_period=_SECONDS_TO_FOLLOW):
                    pass
        except ProcessExitedException as ended:
            if ended.exit_code < 0 and not stopping:
                raise UserError(str(ended)) from None
            return STOPPED if ended.exit_code < 0 else ended.exit_code
    return 0


def _run_rank(rank: int, main: Callable[[], int], processes: int, threads: int, rendezvous: str) -> None:
    os.environ.update({"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(processes)})
    os.environ[_RENDEZVOUS] = rendezvous
    torch.set_num_threads(threads)
    sys.exit(main())


@contextmanager
def process_group(device_name: str) -> Iterator[None]:
    """Join the processes that `launch` or torchrun started, if any: by NCCL on GPUs and Gloo on CPUs."""
    if (processes := int(os.environ.get("WORLD_SIZE", "1"))) == 1:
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
    backend, rank = "nccl" if on_gpu else "gloo", int(os.environ["RANK"])
    dist.init_process_group(backend, os.environ.get(_RENDEZVOUS), world_size=processes, rank=rank)
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # in Detectron2's all_gather
    if rank:
        logging.getLogger("contreg_d2").setLevel(logging.ERROR)
        logging.getLogger("detectron2").setLevel(logging.ERROR)
    try:
        yield
    finally:
        dist.destroy_process_group()


def share_buffers(detector: torch.nn.Module) -> None:
    """Batch-norm statistics drift apart between ranks, and the first rank's are the ones saved."""
    for buffer in detector.buffers() if dist.is_initialized() else ():
        dist.broadcast(buffer, src=0)
