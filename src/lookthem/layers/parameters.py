"""Initialises parameters that FSDP2 may have sharded."""

from typing import Any

import torch
from torch import Tensor

from lookthem.ops.masking import ALL_ROWS


@torch.no_grad()
def assign_parameter(parameter: Any, values: Tensor, rows: slice = ALL_ROWS) -> None:
    """`parameter[rows] = values`. On a sharded parameter, indexing would write to a copy."""
    if not hasattr(parameter, "device_mesh"):
        parameter[rows] = values
        return
    from torch.distributed.tensor import distribute_tensor

    whole = parameter.full_tensor()
    whole[rows] = values
    parameter.copy_(distribute_tensor(whole, parameter.device_mesh, parameter.placements))
