"""A test for each private PyTorch API in use, so that a release that changes one fails here."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import lookthem
from lookthem.ops.torch_internals import (
    assert_on_device,
    get_running_backward_node,
    is_eager_call,
    is_in_forward_mode,
    is_in_transform,
    is_unhooked_module,
)


def test_forward_mode_is_detected():
    with forward_ad.dual_level():
        assert is_in_forward_mode() and not is_eager_call()
    assert not is_in_forward_mode()


def test_transforms_are_detected():
    states = []
    torch.vmap(lambda x: states.append((is_in_transform(), is_eager_call())) or x)(torch.ones(2))
    assert states == [(True, False)] and not is_in_transform()


def test_dispatch_modes_are_detected():
    with FlopCounterMode(display=False):
        assert not is_eager_call()
    assert is_eager_call(torch.ones(1), nn.Parameter(torch.ones(1)), None)


@pytest.mark.parametrize(
    "build_tensor",
    [
        lambda: torch.ones(1, device="meta"),
        lambda: torch.ones(1).to_sparse(),
        lambda: torch._efficientzerotensor(1),
        lambda: torch.ones(1, dtype=torch.complex64).conj().imag,
        lambda: torch.ones(1).as_subclass(type("Subclass", (torch.Tensor,), {})),
    ],
    ids=["meta", "sparse", "zero", "negated", "subclass"],
)
def test_tensors_whose_memory_is_not_their_values(build_tensor):
    assert not is_eager_call(build_tensor())


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("is_global", [False, True])
def test_every_kind_of_hook_is_detected(kind, is_global):
    module = nn.Linear(1, 1)
    owner, prefix = (nn.modules.module, "register_module") if is_global else (module, "register")
    with getattr(owner, f"{prefix}_{kind}_hook")(lambda *_: None):
        assert not is_unhooked_module(module, nn.Linear)
    assert is_unhooked_module(module, nn.Linear)


def test_no_other_module_uses_private_apis():
    # The functions named torch._foreach_* are documented.
    pattern = re.compile(r"\btorch(\.\w+)*\._(?!foreach)[A-Za-z]|from torch\S* import _")
    paths = Path(lookthem.__file__).parent.rglob("*.py")
    assert [p.name for p in paths if pattern.search(p.read_text("utf-8"))] == ["torch_internals.py"]


def test_an_assertion_on_a_tensor():
    assert_on_device(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="the message"):
        assert_on_device(torch.tensor(False), "the message")


def test_the_running_backward_node_is_found():
    y, nodes = torch.ones((), requires_grad=True).exp(), []
    y.grad_fn.register_prehook(lambda _: nodes.append(get_running_backward_node()))
    y.backward()
    assert nodes == [y.grad_fn] and get_running_backward_node() is None
