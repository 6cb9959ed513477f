"""The constants of `torch_nodes`, which imports this module on first use.

`torch.compile` runs an import without tracing it, whereas it would trace a cached function.
"""

from functools import cache

import torch
from torch import Tensor

from lookthem.ops.log_ratio.nodes import NODE_GRIDS, build_basis_polynomials, build_tables

# As lists, which a tracer takes for constants.
_POLYNOMIALS = {dtype: build_basis_polynomials(grid).tolist() for dtype, grid in NODE_GRIDS.items()}
_TABLES = {dtype: build_tables(grid).tolist() for dtype, grid in NODE_GRIDS.items()}


def build_constants(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The basis polynomials, and the tables as [table, source node, target node]."""
    grid = NODE_GRIDS[dtype]
    tables = torch.tensor(_TABLES[dtype], dtype=dtype, device=device)
    index = torch.arange(grid.target_count, device=device)
    offsets = index - index[: grid.source_count, None] + tables.shape[1] // 2
    return torch.tensor(_POLYNOMIALS[dtype], dtype=dtype, device=device), tables[:, offsets]


# A CUDA graph cannot record a copy from the host, so eager calls make it once.
get_cached_constants = cache(torch.inference_mode(False)(build_constants))
