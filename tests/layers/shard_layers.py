"""Runs under torchrun: sharded layers initialise and compute as whole ones do."""

import copy

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lookthem import LogRatioAttention, LookThemAttention


def shard_layer(layer, mesh):
    for module in (*layer.children(), layer):
        if module is layer or isinstance(module, nn.Linear):
            fully_shard(module, mesh=mesh)
    return layer


def reset_sharded_layer(layer, mesh):
    shard_layer(layer, mesh).to_empty(device="cpu").reset_parameters()
    return {name: parameter.full_tensor() for name, parameter in layer.named_parameters()}


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    for layer_class in (LookThemAttention, LogRatioAttention):
        torch.manual_seed(0)
        layer, x = layer_class(16, 4, dtype=torch.bfloat16), torch.randn(2, 9, 16).bfloat16()
        sharded = shard_layer(copy.deepcopy(layer), mesh)
        outputs = [each(x) for each in (layer, sharded)]
        torch.testing.assert_close(*outputs)
        for y in outputs:
            y.square().sum().backward()
        for whole, part in zip(layer.parameters(), sharded.parameters(), strict=True):
            assert (part.grad.full_tensor() - whole.grad).norm() <= 0.02 * whole.grad.norm()

    bias = reset_sharded_layer(LookThemAttention(64, 16, device="meta"), mesh)[
        "to_coefficients.bias"
    ]
    assert (bias.view(4, -1).abs().amax(1) > 32**-0.5).tolist() == [False, False, True, False]
    parameters = reset_sharded_layer(LogRatioAttention(16, 4, device="meta"), mesh)
    assert torch.equal(parameters["shift"], LogRatioAttention(16, 4).shift)
    distributed.destroy_process_group()
