"""The processes of one job: this one, or all that torchrun, Accelerate or mpirun started."""

import atexit
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lookthem.utils.devices import select_device
from lookthem.utils.errors import LookThemError
from lookthem.utils.resources import limit_threads

# torchrun's variables, with their equivalents in Open MPI, MVAPICH, and MPICH or Intel MPI.
_MPI_VARIABLES = {
    "WORLD_SIZE": ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE"),
    "RANK": ("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK"),
    "LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
    "LOCAL_WORLD_SIZE": (
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "MV2_COMM_WORLD_LOCAL_SIZE",
        "MPI_LOCALNRANKS",
    ),
}


class CommunicationError(LookThemError):
    """A collective operation failed, usually because another process has exited."""


@dataclass(frozen=True)
class World:
    """This process's rank in the job. Every process must make the same calls in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # The number of processes on this machine.

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of every process's `tensor`, which is on `device`."""
        if self.size > 1:
            _run_collective(dist.all_reduce, tensor := tensor.clone())
        return tensor

    def gather[T](self, items: list[T]) -> list[T]:
        """Every process's `items`, concatenated in order of rank."""
        parts = [items] * self.size
        if self.size > 1:
            _run_collective(dist.all_gather_object, parts, items)
        return [item for part in parts for item in part]

    def run_on_main[T](self, function: Callable[[], T]) -> T:
        """Call `function` in the main process only, and broadcast its result or its error."""
        outcome: list[T | Exception] = []
        if self.is_main:
            try:
                outcome.append(function())
            except (LookThemError, OSError) as error:
                outcome.append(error)
        (result,) = self.gather(outcome)
        if isinstance(result, Exception):
            raise result
        return result


@contextmanager
def join_process_group(device: torch.device) -> Iterator[World]:
    """Join the launcher's job, if there is one, on this process's device of `device`'s type.

    Within the context, threads are limited to this process's share of the CPUs, and only the main
    process logs below the error level.
    """
    size = _read_launcher_variable("WORLD_SIZE") or 1
    world = World(device) if size == 1 else _initialize_process_group(device, size)
    logger = logging.getLogger("lookthem")
    level = logger.level
    logger.setLevel(level if world.is_main else logging.ERROR)
    try:
        with limit_threads(world.local_size):
            yield world
    finally:
        logger.setLevel(level)


def is_main_process() -> bool:
    """Whether this process prints results. Valid once `join_process_group` has been entered."""
    return not (dist.is_available() and dist.is_initialized() and dist.get_rank())


def _read_launcher_variable(name: str) -> int | None:
    for variable in (name, *_MPI_VARIABLES[name]):
        if value := os.environ.get(variable):
            if not value.isdecimal():
                raise LookThemError(f"{variable} must be a non-negative integer, not {value!r}")
            return int(value)
    return None


def _initialize_process_group(device: torch.device, size: int) -> World:
    def build_error(cause: object) -> LookThemError:
        return LookThemError(f"cannot join the job of {size} processes: {cause}")

    local_size = _read_launcher_variable("LOCAL_WORLD_SIZE") or 1
    if device.type in ("cpu", "mps"):  # Apple's GPU has no collective operations.
        device = torch.device("cpu")
    else:
        index = _read_launcher_variable("LOCAL_RANK")
        if (count := torch.accelerator.device_count()) == 1:  # A scheduler may assign one each.
            index = 0
        elif index is None and (index := device.index) is None:
            raise build_error(f"set LOCAL_RANK or --device to select one of the {count} GPUs")
        device = select_device(f"{device.type}:{index}")
        torch.accelerator.set_device_index(index)
    if not dist.is_initialized():
        rank = _read_launcher_variable("RANK")
        if rank is None or rank >= size:
            raise build_error(f"set RANK from 0 to {size - 1}, or unset WORLD_SIZE to run alone")
        if "MASTER_ADDR" not in os.environ and local_size != size:
            raise build_error("set MASTER_ADDR to the address of the machine that runs rank 0")
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", "29500")
        try:
            backend = dist.get_default_backend_for_device(device)
            dist.init_process_group(backend, rank=rank, world_size=size)
        except (ValueError, RuntimeError) as error:
            raise build_error(error) from error
        # The group lasts until exit, so that one script can train and then evaluate.
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return World(device, dist.get_rank(), dist.get_world_size(), local_size)


def _run_collective(operation: Callable[..., Any], *arguments: Any) -> None:
    try:
        operation(*arguments)
    except RuntimeError as error:
        raise CommunicationError(f"lost the connection to another process: {error}") from error
