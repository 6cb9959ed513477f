import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    DataCollatorWithFlattening,
    DynamicCache,
    StaticCache,
    Trainer,
    TrainingArguments,
)

from lookthem import LogRatioAttention
from lookthem.transformers import LookThemModel

LAYER_TYPES = {"pure": ["linear_attention"] * 2, "hybrid": ["linear_attention", "full_attention"]}
PROMPTS = torch.tensor([[0, 0, 0, 5, 9, 2], [7, 3, 8, 1, 4, 6]])
SEQUENCES = [[3, 4, 5, 6, 7], [8], [9, 10, 11], [12, 13, 14]]


def build_model(auto_class=AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    # Large weights make every token depend on its context.
    options = sizes | {"pad_token_id": 0, "initializer_range": 0.2} | options
    return auto_class.from_config(AutoConfig.for_model("lookthem", **options)).eval()


@pytest.fixture(params=LAYER_TYPES)
def model(request):
    return build_model(layer_types=LAYER_TYPES[request.param])


def generate_tokens(model, prompts=PROMPTS, **options):
    torch.manual_seed(1)
    defaults = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(prompts, attention_mask=(prompts != 0).long(), **defaults | options)


def assert_same_generation(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=0)


def test_positions_are_initialised():
    model, expected = build_model(AutoModel), LogRatioAttention(32, 4, causal=True)
    assert isinstance(model, LookThemModel)
    for layer in model.layers:
        assert torch.equal(layer.self_attn.log_rate, expected.log_rate)
        assert torch.equal(layer.self_attn.shift, expected.shift)


@pytest.mark.parametrize(
    "options",
    [
        {"layer_types": ["linear_attention"]},
        {"layer_types": ["linear_attention", "sliding_attention"]},
        {"num_attention_heads": 5},
    ],
)
def test_an_invalid_config_raises(options):
    with pytest.raises(StrictDataclassError, match=r"layer_types|attention heads"):
        build_model(**options)


def test_saved_weights_load_unchanged(model, tmp_path):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(loaded(PROMPTS).logits, model(PROMPTS).logits)
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    torch.testing.assert_close(classifier.model.state_dict(), model.model.state_dict())


def test_a_missing_parameter_is_initialised_and_a_loaded_one_is_kept(tmp_path):
    model, prefix = build_model(), "model.layers.0.self_attn"
    weights = model.state_dict() | {f"{prefix}.log_rate": torch.ones(4)}
    expected_shift = weights.pop(f"{prefix}.shift")
    model.save_pretrained(tmp_path, state_dict=weights)
    attention = AutoModelForCausalLM.from_pretrained(tmp_path).get_submodule(prefix)
    assert torch.equal(attention.shift, expected_shift)
    assert torch.equal(attention.log_rate, torch.ones(4))


@pytest.mark.parametrize("training", [False, True])
def test_no_future_token_leaks_and_samples_never_mix(model, training):
    tokens = torch.randint(1, 40, (2, 20))
    changed = tokens.clone()
    changed[0, 10:] = 1
    logits, changed_logits = (model.train(training)(x).logits for x in (tokens, changed))
    assert torch.equal(logits[0, :10], changed_logits[0, :10])
    assert torch.equal(logits[1], changed_logits[1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"position_ids_start": 2},
        {"return_flash_attn_kwargs": True},
        {"return_flash_attn_kwargs": True, "return_position_ids": False},
        {"return_seq_idx": True, "return_position_ids": False},
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_each_packed_sequence_gives_its_own_result(model, options, training):
    batch = DataCollatorWithFlattening(**options)([{"input_ids": ids} for ids in SEQUENCES])
    expected = torch.cat([model(torch.tensor([ids])).logits for ids in SEQUENCES], 1)
    torch.testing.assert_close(model.train(training)(**batch).logits, expected, atol=1e-4, rtol=0)


def test_packing_combines_with_padding_in_several_rows(model):
    tokens = torch.tensor([[3, 4, 5, 6, 0, 0], [0, 7, 0, 8, 9, 10]])
    position_ids = torch.tensor([[0, 1, 0, 1, 0, 0], [0, 0, 0, 1, 0, 1]])
    logits = model(tokens, tokens != 0, position_ids).logits[tokens != 0]
    expected = model(torch.arange(3, 11).view(4, 2)).logits.flatten(0, 1)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_unsupported_inputs_raise(model):
    with pytest.raises(ValueError, match="attention_mask must have shape"):
        model(PROMPTS, torch.zeros(2, 1, 6, 6))
    with pytest.raises(ValueError, match=r"attention_mask must have shape \[2, 6\]"):
        model(PROMPTS, torch.ones(2, 7))
    with pytest.raises(ValueError, match="must cover the cached tokens"):
        model(PROMPTS, PROMPTS != 0, cache=model(PROMPTS).cache)
    with pytest.raises(ValueError, match=r"DynamicCache\(config=model.config\)"):
        model(PROMPTS, cache=DynamicCache())
    with pytest.raises(ValueError, match="is_causal=False"):
        model(PROMPTS, is_causal=False)
    with pytest.raises(ValueError, match="packed sequences cannot use a cache"):
        model(PROMPTS, position_ids=torch.tensor([[0, 1, 2] * 2]), cache=model(PROMPTS).cache)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}],
    ids=["greedy", "sampling", "beam search"],
)
def test_cached_generation_equals_uncached(model, options):
    expected = generate_tokens(model, use_cache=False, **options)
    assert_same_generation(generate_tokens(model, **options), expected)


@pytest.mark.parametrize("cache_implementation", ["dynamic", "static"])
@pytest.mark.parametrize("prefill_chunk_size", [None, 1, 2])
def test_cache_options_change_nothing(model, cache_implementation, prefill_chunk_size):
    options = {"cache_implementation": cache_implementation}
    actual = generate_tokens(model, prefill_chunk_size=prefill_chunk_size, **options)
    assert_same_generation(actual, generate_tokens(model))


@torch.no_grad()
def test_a_mask_may_extend_to_the_capacity_of_a_static_cache(model):
    mask, cache = torch.nn.functional.pad(PROMPTS != 0, (0, 4)), StaticCache(model.config, 10)
    logits = torch.cat([model(part, mask, cache=cache).logits for part in PROMPTS.split(2, 1)], 1)
    expected = model(PROMPTS, PROMPTS != 0).logits
    torch.testing.assert_close(logits[PROMPTS != 0], expected[PROMPTS != 0], atol=1e-4, rtol=0)


def test_generation_continues_from_a_returned_cache(model):
    first = generate_tokens(model, suppress_tokens=[0])
    prompts = torch.cat([first.sequences, PROMPTS.flip(0)], 1)  # with padding between the turns
    expected = generate_tokens(model, prompts, use_cache=False)
    assert_same_generation(generate_tokens(model, prompts, cache=first.cache), expected)


def test_left_padding_changes_nothing(model):
    padded, alone = generate_tokens(model), generate_tokens(model, PROMPTS[:1, 3:])
    actual, expected = (torch.stack(output.logits)[:, 0] for output in (padded, alone))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"assistant_early_exit": 1}])
def test_assisted_generation_rolls_back_rejected_tokens(model, options):
    prompt = torch.arange(1, 40).repeat(2)[None]  # Lookup finds a draft after every token.
    actual = generate_tokens(model, prompt, **options)
    assert_same_generation(actual, generate_tokens(model, prompt))


def test_a_cache_continues_a_sequence_with_gradients(model):
    first = model(PROMPTS[:, :4])
    logits = torch.cat([first.logits, model(PROMPTS[:, 4:], cache=first.cache).logits], 1)
    assert first.cache.get_seq_length() == 6
    gradients = [
        torch.autograd.grad(y.square().mean(), list(model.parameters()))
        for y in (logits, model(PROMPTS, use_cache=False).logits)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_the_cache_does_not_grow():
    def count_bytes(value):
        if isinstance(value, torch.Tensor):
            return value.untyped_storage().nbytes()
        if isinstance(value, list | tuple):
            return sum(map(count_bytes, value))
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        return count_bytes(list(fields.values())) if fields else 0

    short, long = (generate_tokens(build_model(), max_new_tokens=n).cache for n in (2, 60))
    assert long.get_seq_length() == 65
    assert count_bytes(short) == count_bytes(long) > 0


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(model, use_reentrant):
    batch = DataCollatorWithFlattening()([{"input_ids": ids} for ids in SEQUENCES])
    expected = torch.autograd.grad(model.train()(**batch).loss, list(model.parameters()))
    calls = []
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(None))
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    model(**batch).loss.backward()
    assert len(calls) == 2
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)


@pytest.mark.parametrize("pad_token_id", [0, 1, None])
def test_classification_ignores_padding_on_either_side(pad_token_id):
    model = build_model(AutoModelForSequenceClassification, num_labels=3, pad_token_id=pad_token_id)
    tokens = torch.tensor([[0, 0, 5, 9, 2], [5, 9, 2, 0, 0]])
    expected = model(torch.tensor([[5, 9, 2]])).logits.expand(2, 3)
    torch.testing.assert_close(model(tokens, tokens != 0).logits, expected)
    embeddings = model.get_input_embeddings()(tokens)
    torch.testing.assert_close(model(None, tokens != 0, inputs_embeds=embeddings).logits, expected)
    if pad_token_id == 0:
        torch.testing.assert_close(model(tokens[1:]).logits, expected[1:])


@pytest.mark.parametrize("task", ["language model", "classification"])
def test_trainer_reduces_the_loss(task, tmp_path):
    if task == "language model":
        model, collator = build_model(), DataCollatorWithFlattening()
        dataset = [{"input_ids": ids} for ids in SEQUENCES]
    else:
        model, collator = build_model(AutoModelForSequenceClassification), None
        dataset = [{"input_ids": [first, 5, 6], "labels": first - 1} for first in (1, 2)]
    arguments = TrainingArguments(
        tmp_path, max_steps=15, learning_rate=1e-2, use_cpu=True, disable_tqdm=True
    )
    trainer = Trainer(model, arguments, collator, dataset, dataset)
    initial_loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.3 * initial_loss


def test_fsdp2_on_two_processes_equals_one_process():
    script = Path(__file__).with_name("train_with_fsdp.py")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command = [sys.executable, *launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run([*command, script], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("parameters match") == 2
