from copy import deepcopy

import pytest
import torch

from lookthem import LookThem


@pytest.mark.parametrize(
    ("name", "scaled_name"),
    [("mod1.2", "mod1.2.2"), ("mod2.0.0", "mod2.0.0"), ("transform.4", "transform.4")],
)
@pytest.mark.parametrize("use_hook", [True, False])
def test_a_hook_or_an_adapter_on_a_submodule_takes_effect(name, scaled_name, use_hook):
    torch.manual_seed(0)
    model, x = LookThem(dtype=torch.float64), torch.randn(3, 5, 1, dtype=torch.float64)
    reference, unchanged = deepcopy(model), model(x)
    with torch.no_grad():
        for parameter in reference.get_submodule(scaled_name).parameters():
            parameter *= 2
    module, gain = model.get_submodule(name), torch.tensor(2.0, requires_grad=True)
    if use_hook:
        module.register_forward_hook(lambda _module, _inputs, output: gain * output)
    else:
        module.forward = lambda inputs, forward=module.forward: gain * forward(inputs)
    actual = model(x)
    torch.testing.assert_close(actual, reference(x))
    assert not torch.equal(actual, unchanged)
    assert torch.autograd.grad(actual.sum(), gain)[0] != 0
