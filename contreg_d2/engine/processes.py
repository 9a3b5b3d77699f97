"""The processes of one run: starting them, joining them, and the signals that ask them to save and stop."""

import gc
import logging
import os
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch.multiprocessing import ProcessExitedException, start_processes

from contreg_d2.errors import UserError
from contreg_d2.modeling.devices import SharedDevice, resolve_device

_RENDEZVOUS = "CONTREG_RENDEZVOUS"  # where the processes of `launch` find each other
_SECONDS_TO_FOLLOW = 30  # for the other processes, once one has failed or stopped
STOPPED = 130  # the exit status of a run that a signal stopped
_STOP = (signal.SIGINT, signal.SIGTERM)
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # what schedulers send ahead of a time limit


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
    if device_name.startswith("cuda:"):
        raise SharedDevice(device_name)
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
        # Gloo's threads live as long as anything refers to the group, and one that frees a tensor while
        # Python shuts down aborts the process.
        comm._get_global_gloo_group.cache_clear()
        gc.collect()
        dist.destroy_process_group()


def share_buffers(detector: torch.nn.Module) -> None:
    """Batch-norm statistics drift apart between ranks, and the first rank's are the ones saved."""
    for buffer in detector.buffers() if dist.is_initialized() else ():
        dist.broadcast(buffer, src=0)


@contextmanager
def on_stop_signal(react: Callable[[], None]) -> Iterator[None]:
    """Within the block, Ctrl-C, SIGTERM and a scheduler's warning call `react` and do nothing else.

    A warning that the program handles itself, as submitit does, is left to it.
    """
    numbers = [*_STOP, *(number for number in _WARNINGS if signal.getsignal(number) == signal.SIG_DFL)]
    with _handled(numbers, lambda *_: react()):
        yield


def ignoring_warnings() -> AbstractContextManager[None]:
    """A context whose new processes will ignore a scheduler's warning, and leave it to this one."""
    return _handled(_WARNINGS, signal.SIG_IGN)


def leave_signals_to_the_trainer(worker: int) -> None:
    """Keep a loader's worker alive through a signal to the whole job, since the trainer must live to save."""
    os.setpgrp()
    for number in (signal.SIGINT, *_WARNINGS):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        # Python ends its workers by SIGTERM too, and would wait forever for one that ignored it.
        def end_at_the_trainers_word(trainer: int) -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != trainer:
                pass
            os._exit(0)

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=end_at_the_trainers_word, args=[os.getppid()], daemon=True).start()


@contextmanager
def _handled(numbers: Iterable[signal.Signals], handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
