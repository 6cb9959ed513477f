"""Run by torchrun: a sharded model must initialise and train as an unsharded one does."""

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lookthem import LogRatioAttention
from lookthem.transformers import LookThemConfig, LookThemForCausalLM


def gather_parameters(model):
    return {name: parameter.full_tensor() for name, parameter in model.named_parameters()}


def train_model(model, tokens):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    position_ids = torch.arange(6).repeat(2)[None]  # two packed sequences in each row
    for _ in range(3):
        optimizer.zero_grad()
        model(tokens, position_ids=position_ids, labels=tokens).loss.backward()
        optimizer.step()


def main():
    distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    tokens = torch.randint(40, (4, 12))
    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48}
    config = LookThemConfig(num_hidden_layers=2, num_attention_heads=4, **sizes)
    with torch.device("meta"):
        sharded = LookThemForCausalLM(config)
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    sharded.to_empty(device="cpu")
    sharded.init_weights()

    unsharded = LookThemForCausalLM(config)
    unsharded.load_state_dict(gather_parameters(sharded))
    attention, expected = unsharded.model.layers[1].self_attn, LogRatioAttention(32, 4, causal=True)
    assert torch.equal(attention.log_rate, expected.log_rate)
    assert torch.equal(attention.shift, expected.shift)

    train_model(sharded, tokens.chunk(2)[distributed.get_rank()])
    train_model(unsharded, tokens)
    torch.testing.assert_close(gather_parameters(sharded), dict(unsharded.named_parameters()))
    print("parameters match")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
