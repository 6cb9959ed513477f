"""Replaces the self-attention of an existing model with log-ratio attention."""

import copy
import inspect
import warnings
from typing import Any

from torch import Tensor, nn

from lookthem.layers.log_ratio import LogRatioAttention
from lookthem.layers.patch_grid import PatchGrid
from lookthem.layers.timm_adapter import TimmRopeSelfAttention, TimmSelfAttention
from lookthem.layers.torch_adapter import TorchSelfAttention
from lookthem.ops.log_ratio_scores.reference import Position

_TORCH_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
# timm is optional and slow to import, so its classes are identified by name.
_TIMM_CLASSES = (
    "timm.layers.attention.Attention",
    "timm.layers.attention.AttentionRope",
    "timm.layers.attention_flex.AttentionFlex",
    "timm.layers.diff_attention.DiffAttention",
    "timm.models.eva.EvaAttention",
)


def replace_attention(
    model: nn.Module,
    *,
    num_heads: int | None = None,
    position: Position | None = None,
    causal: bool = False,
    backend: str = "auto",
) -> list[str]:
    """Replace, in place, the self-attention of PyTorch's Transformer layers and of timm's ViTs.

    The new modules are untrained, and keep the device, dtype and training mode of the old ones.
    Cross-attention is unchanged. If this raises, `model` is unchanged.

    Args:
        model: A module that contains such layers. Create its optimizer after this call.
        num_heads: By default the replaced module's, raised to at least 4 (8 on a grid).
        position: As for `LogRatioAttention`. By default "grid" in a ViT, "none" in a ViT with
            patch dropout, and otherwise "sequence".
        causal: Whether every call is causal, with all heads initialised to attend to earlier
            tokens. By default each call's mask and `is_causal` decide.
        backend: As for `log_ratio_attention`.

    Returns:
        The names of the replaced modules, as in `model.named_modules()`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    names = [name for name in modules if name and _is_self_attention(name, modules)]
    if not names and not any(isinstance(m, LogRatioAttention) for m in modules.values()):
        warnings.warn(
            f"replace_attention found no PyTorch Transformer layer and no timm ViT attention in "
            f"{type(model).__name__}, so the model is unchanged",
            stacklevel=2,
        )

    # Keyed by module, so that layers that shared their attention still share it.
    replacements: dict[nn.Module, LogRatioAttention] = {}
    grids: dict[nn.Module, PatchGrid] = {}
    for name in names:
        if (old := modules[name]) in replacements:
            continue
        parameter = next(old.parameters())
        options = {"causal": causal, "backend": backend}
        options |= {"device": parameter.device, "dtype": parameter.dtype}
        try:
            if isinstance(old, nn.MultiheadAttention):
                new = _build_torch_adapter(old, num_heads, position, options)
            else:
                vit = _find_vit(name, modules)
                new = _build_timm_adapter(old, vit, grids, num_heads, position, options)
        except ValueError as error:
            raise ValueError(f"cannot replace {name}: {error}") from None
        replacements[old] = new.train(old.training)
    _tie_parameters(replacements)

    block_grids = {}
    for name in names:
        model.set_submodule(name, new := replacements[modules[name]])
        if isinstance(new, TimmSelfAttention) and new.grid is not None:
            block_grids[modules[name.rpartition(".")[0]]] = new.grid
    for block, grid in block_grids.items():
        block.register_forward_hook(grid.annotate_graph)
    for patch_embed, grid in grids.items():
        patch_embed.register_forward_hook(grid.record_size)
    for module in modules.values():
        # Its nested-tensor path reads softmax attention's parameters.
        if isinstance(module, nn.TransformerEncoder) and any(
            isinstance(child, TorchSelfAttention) for child in module.modules()
        ):
            module.use_nested_tensor = False
    return names


def _tie_parameters(replacements: dict[Any, LogRatioAttention]) -> None:
    """Modules that shared the weights of their input or output projections still do."""
    input_owners: dict[tuple[Tensor, int], LogRatioAttention] = {}
    output_owners: dict[Tensor, LogRatioAttention] = {}
    for old, new in replacements.items():
        input_weight = next(parameter for parameter in old.parameters() if parameter.ndim == 2)
        owner = input_owners.setdefault((input_weight, new.num_heads), new)
        new.score_proj, new.log_rate, new.shift = owner.score_proj, owner.log_rate, owner.shift
        projection = old.out_proj if isinstance(old, nn.MultiheadAttention) else old.proj
        new.out_proj.weight = output_owners.setdefault(projection.weight, new).out_proj.weight


def _is_self_attention(name: str, modules: dict[str, Any]) -> bool:
    parent_name, _, attribute = name.rpartition(".")
    if isinstance(modules[name], nn.MultiheadAttention):
        return attribute == "self_attn" and isinstance(modules[parent_name], _TORCH_LAYERS)
    module_class = type(modules[name])
    return f"{module_class.__module__}.{module_class.__name__}" in _TIMM_CLASSES


def _find_vit(name: str, modules: dict[str, Any]) -> Any:
    """The nearest ancestor that defines the order of the tokens, or None."""
    while name:
        name = name.rpartition(".")[0]
        if hasattr(modules[name], "num_prefix_tokens"):
            return modules[name]
    return None


def _select_head_count(dim: int, old_count: int, position: Position) -> int:
    """Enough heads for a short-range and a long-range one in each direction."""
    minimum = max(old_count, 8 if position == "grid" else 4)
    return next((count for count in range(minimum, dim) if dim % count == 0), dim)


def _build_torch_adapter(
    old: nn.MultiheadAttention,
    num_heads: int | None,
    position: Position | None,
    options: dict[str, Any],
) -> LogRatioAttention:
    if position == "grid":
        raise ValueError('position="grid" needs a timm ViT, whose patch_embed defines the grid')
    position = position or "sequence"
    if num_heads is None:
        num_heads = _select_head_count(old.embed_dim, old.num_heads, position)
    return TorchSelfAttention(
        old.embed_dim, num_heads, batch_first=old.batch_first, position=position, **options
    )


def _build_timm_adapter(
    old: Any,
    vit: Any,
    grids: dict[nn.Module, PatchGrid],
    num_heads: int | None,
    position: Position | None,
    options: dict[str, Any],
) -> LogRatioAttention:
    dim = next(m for m in old.modules() if isinstance(m, nn.Linear)).in_features
    if old.proj.out_features != dim:
        raise ValueError(f"dim_out ({old.proj.out_features}) must equal dim ({dim})")
    patch_embed: Any = getattr(vit, "patch_embed", None)
    has_grid = hasattr(patch_embed, "dynamic_feat_size")
    if position is None:
        # Patch dropout also shuffles the patches, so their order carries no information.
        drops_patches = getattr(getattr(vit, "patch_drop", None), "prob", 0) > 0
        position = "none" if drops_patches else "grid" if has_grid else "sequence"
    grid = None
    if position == "grid":
        if not has_grid:
            raise ValueError('position="grid" needs the whole ViT, with its patch_embed')
        grid = grids.setdefault(patch_embed, PatchGrid(patch_embed))
    if num_heads is None:
        num_heads = _select_head_count(dim, old.num_heads, position)
    has_rope = "rope" in inspect.signature(old.forward).parameters
    return (TimmRopeSelfAttention if has_rope else TimmSelfAttention)(
        dim,
        num_heads,
        prefix_count=getattr(vit, "num_prefix_tokens", 0),
        grid=grid,
        proj_drop=copy.deepcopy(old.proj_drop),
        position=position,
        **options,
    )
