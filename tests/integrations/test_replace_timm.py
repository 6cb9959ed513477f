import copy
import pickle
from functools import partial

import pytest
import timm
import torch
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from lookthem import mixing_map, replace_attention

DIM = 48
CAUSAL = torch.ones(49, 49, dtype=torch.bool).tril()


def build_vit(name="vit_tiny_patch16_224", position=None, **options):
    torch.manual_seed(0)
    defaults = {"img_size": (24, 32), "patch_size": 4, "embed_dim": DIM, "num_heads": 3, "depth": 2}
    model = timm.create_model(name, num_classes=5, **defaults | options)
    names = replace_attention(model, position=position)
    assert names == [f"blocks.{index}.attn" for index in range(len(model.blocks))]
    return model


@pytest.mark.parametrize(
    ("name", "options", "position"),
    [
        ("vit_tiny_patch16_224", {}, "grid"),
        ("vit_tiny_patch16_224", {"class_token": False, "global_pool": "avg"}, "grid"),
        ("vit_tiny_patch16_224", {"reg_tokens": 4, "attn_layer": "diff", "num_heads": 2}, "grid"),
        ("vit_tiny_patch16_224", {"patch_drop_rate": 0.5}, "none"),
        ("deit_tiny_distilled_patch16_224", {}, "grid"),
        ("eva02_tiny_patch14_224", {}, "grid"),
        ("vit_small_patch16_dinov3", {}, "grid"),
        ("naflexvit_base_patch16_gap", {}, "sequence"),
    ],
)
def test_a_vit_trains_and_samples_never_mix(name, options, position):
    model, images = build_vit(name, **options), torch.randn(3, 3, 24, 32)
    assert model.blocks[0].attn.position == position
    model(images).square().sum().backward()
    assert model.blocks[0].attn.score_proj.weight.grad.any()
    changed = torch.cat([torch.randn(1, 3, 24, 32), images[1:]])
    assert torch.equal(model.eval()(images)[1:], model(changed)[1:])


@pytest.mark.parametrize("position", ["grid", "sequence", "none"])
def test_the_class_token_receives_from_all_patches_evenly(position):
    model = build_vit(position=position, img_size=96, depth=1, reg_tokens=2)
    images = torch.randn(8, 3, 96, 96, requires_grad=True)
    model(images)[:, 0].sum().backward()
    influence = torch.nn.functional.avg_pool2d(images.grad.abs().mean((0, 1))[None], 4)
    assert influence.min() > 0.3 * influence.median() > 0


@pytest.mark.parametrize("use_padding", [False, True])
def test_the_output_equals_the_mixing_map(use_padding):
    attention, x = build_vit(reg_tokens=2).blocks[0].attn, torch.randn(2, 51, DIM)
    mask = torch.arange(51) < torch.tensor([[51], [30]]) if use_padding else None
    matrix = mixing_map(attention, x, mask)
    heads = x.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
    expected = attention.out_proj((matrix @ heads).transpose(1, 2).flatten(2))
    y = attention(x, None if mask is None else mask[:, None, None])
    torch.testing.assert_close(y, expected)
    assert (matrix[0, :, 3:, :3] > 0).all()  # Patches receive from class and register tokens.


def test_heads_start_at_the_four_neighbours_of_a_patch():
    attention = build_vit().blocks[0].attn
    patch_matrix = mixing_map(attention, torch.zeros(1, 49, DIM))[0, :, 1:, 1:]
    index = 2 * 8 + 3  # row 2, column 3 of 6 x 8
    offsets = patch_matrix[::2, index].argmax(1) - index
    assert offsets.tolist() == [-1, 1, -8, 8]


def test_the_grid_follows_the_image_size():
    dynamic = build_vit(dynamic_img_size=True)
    dynamic(torch.randn(1, 3, 24, 32))
    dynamic, fixed = copy.deepcopy(dynamic), build_vit()
    fixed.load_state_dict(dynamic.state_dict())
    fixed.set_input_size((32, 24))
    images = torch.randn(2, 3, 32, 24)
    torch.testing.assert_close(dynamic(images), fixed(images))
    assert dynamic.blocks[0].attn.grid.get_size(48) == (8, 6)


def run_checkpointed(model, images, scope, use_reentrant):
    run = partial(checkpoint, use_reentrant=use_reentrant)
    if scope == "model":
        return run(model.forward_features, images.clone().requires_grad_())
    x = model._pos_embed(model.patch_embed(images))
    if scope == "segment":
        return model.norm(run(model.blocks, x))
    if scope == "nested":
        run_blocks = partial(checkpoint_sequential, model.blocks, 2, use_reentrant=use_reentrant)
        return model.norm(run(run_blocks, x))
    for block in model.blocks:
        x = run(block, x)
    return model.norm(x)


def compute_gradients(model, run, batches):
    """All forward passes precede the backward pass."""
    model.zero_grad()
    sum(run(images)[..., 0].square().mean() for images in batches).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.fixture
def batches():
    torch.manual_seed(1)
    return [torch.randn(2, 3, *size) for size in [(24, 32), (16, 12), (32, 24), (16, 48)]]


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("scope", ["block", "segment", "nested", "model"])
@pytest.mark.parametrize("is_embedding_frozen", [False, True])
def test_checkpointing_recomputes_each_grid(batches, scope, use_reentrant, is_embedding_frozen):
    model = build_vit(dynamic_img_size=True)
    model.patch_embed.requires_grad_(not is_embedding_frozen)
    run = partial(run_checkpointed, model, scope=scope, use_reentrant=use_reentrant)
    actual = compute_gradients(model, run, batches)
    torch.testing.assert_close(actual, compute_gradients(model, model.forward_features, batches))


def test_checkpointing_finds_the_grid_when_only_mlps_are_trained(batches):
    model = build_vit(dynamic_img_size=True).requires_grad_(False)
    for block in model.blocks:
        block.mlp.requires_grad_()
    expected = compute_gradients(model, model.forward_features, batches)
    model.set_grad_checkpointing()
    torch.testing.assert_close(compute_gradients(model, model.forward_features, batches), expected)


def test_checkpointing_compiled_blocks_finds_the_grid_or_raises(batches):
    model, batches = build_vit(dynamic_img_size=True, depth=1), batches[::2]
    expected = compute_gradients(model, model.forward_features, batches)
    torch.compiler.reset()
    model.blocks[0].compile(backend="eager")
    run = partial(run_checkpointed, model, scope="block", use_reentrant=True)
    torch.testing.assert_close(compute_gradients(model, run, batches), expected)
    model.patch_embed.requires_grad_(False)
    with pytest.raises(RuntimeError, match="two grids of equal patch count"):
        compute_gradients(model, run, batches)


def test_a_compiled_vit_is_one_graph_that_follows_the_grid(batches):
    model, batches = build_vit(dynamic_img_size=True, depth=1), batches[::2]
    expected = compute_gradients(model, model.forward_features, batches)
    model.set_grad_checkpointing()
    torch.compiler.reset()
    run = torch.compile(model.forward_features, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compute_gradients(model, run, batches), expected)


@pytest.mark.parametrize("dynamic_img_size", [False, True])
def test_a_convolutional_embedding_may_round_the_grid_up(dynamic_img_size):
    backbone = torch.nn.Conv2d(3, 8, 3, stride=4, padding=1)
    backbone.num_features = 8
    embed_layer = partial(timm.layers.HybridEmbed, backbone, feature_ratio=4, feature_size=(7, 9))
    options = {"img_size": (26, 34), "patch_size": 1, "dynamic_img_size": dynamic_img_size}
    model = build_vit(embed_layer=embed_layer, **options)
    height, patch_rows = (18, 5) if dynamic_img_size else (26, 7)
    model(torch.randn(1, 3, height, 34))
    assert model.blocks[0].attn.grid.get_size(patch_rows * 9) == (patch_rows, 9)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "eva02_tiny_patch14_224"])
def test_a_vit_on_the_meta_device_is_initialised_and_pickled(name):
    model, images = build_vit(name, device="meta").to_empty(device="cpu"), torch.randn(1, 3, 24, 32)
    model.init_weights()
    expected = build_vit(name).blocks[0].attn
    assert torch.equal(model.blocks[0].attn.log_rate, expected.log_rate)
    assert model.state_dict().keys() == build_vit(name).state_dict().keys()
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(images), model(images))


def test_positional_arguments_keep_the_order_of_the_replaced_class():
    attention, x = build_vit("eva02_tiny_patch14_224").blocks[0].attn, torch.randn(2, 49, DIM)
    assert torch.equal(attention(x, None, CAUSAL), attention(x, is_causal=True))


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"attn_mask": CAUSAL}, {"attn_mask": CAUSAL.float().log()}]
)
def test_no_future_patch_leaks(options):
    model, images = build_vit(), torch.randn(2, 3, 24, 32)
    changed = images.clone()
    changed[:, :, 12:] += 1
    y, changed_y = (model.forward_features(x, **options) for x in (images, changed))
    assert torch.equal(y[:, :25], changed_y[:, :25])
    assert not torch.equal(y[:, 25], changed_y[:, 25])


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_padding_equals_truncation(is_symmetric):
    attention, x = build_vit(position="sequence").blocks[0].attn, torch.randn(2, 20, DIM)
    mask = torch.arange(20) < torch.tensor([[20], [12]])
    attn_mask = mask[:, None, None] & (mask[:, None, :, None] if is_symmetric else True)
    y = attention(x.masked_fill(~mask[..., None], torch.nan), attn_mask.float().log())
    torch.testing.assert_close(y[1:, :12], attention(x[1:, :12]))


def test_unsupported_inputs_raise():
    attention, x = build_vit().blocks[0].attn, torch.randn(2, 49, DIM)
    with pytest.raises(ValueError, match="no other pattern"):
        attention(x, CAUSAL.triu(-3))
    with pytest.raises(ValueError, match="only 0 and -inf"):
        attention(x, torch.randn(49, 49))
    with pytest.raises(ValueError, match="must not hide a class or register token"):
        attention(x, (torch.arange(49) > 0).expand(49, 49))
    with pytest.raises(ValueError, match="must broadcast"):
        attention(x, CAUSAL[:2])
    with pytest.raises(ValueError, match='position="none"'):
        attention(x[:, :13])


def test_autocast_stays_close_to_float32():
    attention, x = build_vit().blocks[0].attn, torch.randn(2, 49, DIM)
    with torch.autocast("cpu", torch.bfloat16):
        y = attention(x)
    assert (y - attention(x)).norm() < 1e-2 * y.norm()
