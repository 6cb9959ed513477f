import copy

import pytest
import torch
from torch import nn

from lookthem import LogRatioAttention, mixing_map, replace_attention

DIM, HEADS, LENGTH = 32, 4, 11
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
PADDING = torch.arange(LENGTH) >= torch.tensor([[LENGTH], [7], [4]])


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def build_layer(layer_class=nn.TransformerEncoderLayer, **options):
    return layer_class(DIM, HEADS, 48, 0.0, **{"batch_first": True} | options)


def build_encoder(batch_first=True, **options):
    layer = build_layer(batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
    replace_attention(encoder, **options)
    return encoder


def to_additive(mask, value=-torch.inf):
    return torch.zeros(mask.shape).masked_fill(mask, value)


def assert_causal(run):
    x = torch.randn(3, LENGTH, DIM)
    changed = x.clone()
    changed[:, 5:] = torch.randn(3, LENGTH - 5, DIM)
    assert torch.equal(run(x)[:, :5], run(changed)[:, :5])
    changed = x.clone()
    changed[:, 0] = torch.randn(3, DIM)
    assert not torch.equal(run(x)[:, 5], run(changed)[:, 5])


def test_only_self_attention_is_replaced():
    model = nn.Transformer(DIM, HEADS, 1, 2, 48, batch_first=True)
    model.pool = nn.MultiheadAttention(DIM, HEADS)
    names = replace_attention(model)
    layer_names = "encoder.layers.0", "decoder.layers.0", "decoder.layers.1"
    assert names == [f"{name}.self_attn" for name in layer_names]
    assert all(isinstance(model.get_submodule(name), LogRatioAttention) for name in names)
    assert type(model.decoder.layers[0].multihead_attn) is type(model.pool) is nn.MultiheadAttention
    assert replace_attention(model) == []
    model(torch.randn(2, 5, DIM), torch.randn(2, 7, DIM)).square().sum().backward()
    assert all(p.grad is not None for name in names for p in model.get_submodule(name).parameters())


def test_a_model_without_attention_gets_a_warning():
    with pytest.warns(UserWarning, match="Linear, so the model is unchanged"):
        assert replace_attention(nn.Linear(2, 2)) == []


@pytest.mark.parametrize("training", [False, True])
def test_device_dtype_and_mode_are_kept(training):
    layer = build_layer(device="meta", dtype=torch.bfloat16).train(training)
    replace_attention(layer)
    assert {(p.device.type, p.dtype) for p in layer.parameters()} == {("meta", torch.bfloat16)}
    assert {module.training for module in layer.modules()} == {training}


def test_shared_attention_stays_shared():
    model = nn.Sequential(build_layer(), build_layer())
    model[1].self_attn = model[0].self_attn
    assert len(replace_attention(model)) == 2
    assert model[0].self_attn is model[1].self_attn


def test_tied_weights_stay_tied():
    model = nn.Sequential(build_layer(), build_layer(), build_layer())
    model[1].self_attn.in_proj_weight = model[0].self_attn.in_proj_weight
    model[2].self_attn.out_proj.weight = model[0].self_attn.out_proj.weight
    replace_attention(model)
    first, *others = (dict(layer.self_attn.named_parameters()) for layer in model)
    tied_names = [{name for name in first if first[name] is other[name]} for other in others]
    assert tied_names == [first.keys() - {"out_proj.weight"}, {"out_proj.weight"}]


@pytest.mark.parametrize("options", [{"num_heads": 16}, {"position": "grid"}, {"backend": "?"}])
def test_an_error_leaves_the_model_unchanged(options):
    model = nn.Sequential(build_layer(), nn.TransformerEncoderLayer(24, 4))
    with pytest.raises(ValueError, match=r"cannot replace \d.self_attn"):
        replace_attention(model, **options)
    assert all(type(layer.self_attn) is nn.MultiheadAttention for layer in model)


@pytest.mark.parametrize("use_padding", [False, True])
def test_layouts_agree_and_samples_never_mix(use_padding):
    batch_first, length_first = build_encoder(), build_encoder(batch_first=False)
    length_first.load_state_dict(batch_first.state_dict())
    x, padding = torch.randn(3, LENGTH, DIM), PADDING if use_padding else None
    changed = torch.cat([torch.randn(1, LENGTH, DIM), x[1:]])
    expected = batch_first(x, None, padding)
    assert torch.equal(batch_first(changed, None, padding)[1:], expected[1:])
    y, changed_y = (length_first(t.transpose(0, 1), None, padding) for t in (x, changed))
    assert torch.equal(y[:, 1:], changed_y[:, 1:])
    torch.testing.assert_close(y.transpose(0, 1), expected)
    for model in (batch_first, length_first):
        unbatched = model(x[1], None, PADDING[1] if use_padding else None)
        torch.testing.assert_close(unbatched, expected[1])


@pytest.mark.parametrize("padding", [PADDING, to_additive(PADDING), to_additive(PADDING, -1e4)])
@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_padding_equals_truncation(padding, training):
    encoder, x = build_encoder().train(training), torch.randn(3, LENGTH, DIM)
    y = encoder(x.masked_fill(PADDING[..., None], torch.nan), src_key_padding_mask=padding)
    torch.testing.assert_close(y[1, :7], encoder(x[1, :7]))


@pytest.mark.parametrize(
    ("mask", "is_causal"),
    [
        (FUTURE, False),
        (FUTURE, True),
        (None, True),
        (to_additive(FUTURE), False),
        (to_additive(FUTURE, -1e9), False),
        (FUTURE.expand(3 * HEADS, -1, -1), False),
    ],
)
@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_no_future_token_leaks(mask, is_causal, training):
    encoder, memory = build_encoder().train(training), torch.randn(3, 6, DIM)
    decoder = nn.TransformerDecoder(build_layer(nn.TransformerDecoderLayer), 2).train(training)
    replace_attention(decoder)
    assert_causal(lambda x: encoder.layers[0](x, mask, is_causal=is_causal))
    assert_causal(lambda x: encoder(x, mask, is_causal=is_causal or None))
    assert_causal(lambda x: decoder(x, memory, mask, tgt_is_causal=is_causal or None))


def test_causal_and_padding_masks_combine():
    encoder, x = build_encoder(), torch.randn(3, LENGTH, DIM)
    y = encoder(x, FUTURE, PADDING.flip(1))
    torch.testing.assert_close(y[1, -7:], encoder(x[1, -7:], is_causal=True))


def test_the_causal_option_needs_no_mask_and_initialises_backward_heads():
    encoder = build_encoder(causal=True)
    assert_causal(encoder)
    assert (encoder.layers[0].self_attn.shift < 0).all()


def test_a_mask_that_allows_everything_changes_nothing():
    encoder, x = build_encoder(), torch.randn(3, LENGTH, DIM)
    assert torch.equal(encoder(x, torch.zeros(LENGTH, LENGTH)), encoder(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"src_mask": FUTURE.T}, "no other pattern"),
        ({"src_mask": FUTURE | FUTURE.T.tril(-3)}, "no other pattern"),
        ({"src_mask": torch.stack([FUTURE, FUTURE & False] * 6)}, "no other pattern"),
        ({"src_mask": FUTURE.T, "is_causal": True}, "not the causal mask"),
        ({"src_mask": FUTURE.float()}, "only 0 and -inf"),
        ({"src_mask": to_additive(FUTURE).requires_grad_()}, "learned bias"),
        ({"src_mask": FUTURE[:5, :5]}, "attn_mask must have shape"),
        ({"src_key_padding_mask": PADDING.float()}, "only 0 and -inf"),
        ({"src_key_padding_mask": PADDING.T}, "key_padding_mask must have shape"),
    ],
)
def test_an_unsupported_mask_raises(options, message):
    with pytest.raises(ValueError, match=message):
        build_encoder().layers[0](torch.randn(3, LENGTH, DIM), **options)


def test_a_direct_call_returns_weights_and_refuses_cross_attention():
    attention, x = build_encoder().layers[0].self_attn, torch.randn(3, LENGTH, DIM)
    weights = attention(x, x.clone(), x, PADDING, need_weights=True)[1]
    torch.testing.assert_close(weights, mixing_map(attention, x, ~PADDING).mean(1))
    with pytest.raises(ValueError, match="value must equal query"):
        attention(x, x, x + 1)


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
@pytest.mark.parametrize("scope", ["", "layers", "layers.1"])
def test_evaluation_mode_equals_training_mode(scope):
    """An encoder outside `scope` keeps its nested-tensor path."""
    encoder, x = nn.TransformerEncoder(build_layer(), 2), torch.randn(3, LENGTH, DIM)
    replace_attention(encoder.get_submodule(scope))
    expected, expected_padded = encoder(x), encoder(x, None, PADDING)
    encoder = copy.deepcopy(encoder).eval()
    with torch.inference_mode():
        torch.testing.assert_close(encoder(x), expected)
        torch.testing.assert_close(encoder(x, None, PADDING)[~PADDING], expected_padded[~PADDING])


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@torch.no_grad()
def test_each_nested_sequence_gives_its_own_result(layout):
    encoder, sequences = build_encoder().eval(), [torch.randn(n, DIM) for n in (5, 1, 9)]
    outputs = encoder(torch.nested.nested_tensor(sequences, layout=layout))
    for y, x in zip(outputs.unbind(), sequences, strict=True):
        torch.testing.assert_close(y, encoder(x))


def test_a_compiled_layer_is_one_graph_and_still_checks_its_masks():
    layer, x = build_encoder().layers[0], torch.randn(3, LENGTH, DIM)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, FUTURE, PADDING, True), layer(x, FUTURE, PADDING, True))
    with pytest.raises(RuntimeError, match="not the causal mask"):
        compiled(x, ~FUTURE, PADDING, True)
