import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import lookthem
from lookthem.data import ImageSet, open_dataset
from lookthem.models.presets import PRESETS
from lookthem.training.batches import BatchLoader
from lookthem.training.batchnorm import synchronize_batch_norm
from lookthem.training.capacity import check_parameter_memory
from lookthem.training.config import TrainConfig
from lookthem.training.cuda import configure_cuda
from lookthem.training.loop import Trainer
from lookthem.training.plan import build_plan
from lookthem.training.precision import select_precision
from lookthem.training.step import compute_adjusted_loss
from lookthem.utils.distributed import World

CPU = torch.device("cpu")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(8, 60), st.integers(4, 8), st.integers(1, 4), st.integers(0, 2**32 - 1))
def test_processes_share_the_batches_of_one_process(count, batch_size, size, seed):
    pixels = np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1)
    images = ImageSet(pixels, np.arange(count), (), [])

    def iterate_batches(rank, size, epoch=0):
        source = BatchLoader(images, batch_size, seed, World(CPU, rank, size))
        for batch, labels, indices in source.iterate_epoch(epoch, 0, count):
            assert batch.flatten().tolist() == labels.tolist() == indices.tolist()
            yield indices.tolist()

    single = list(iterate_batches(0, 1))
    assert {len(set(batch)) for batch in single} == {batch_size}
    assert set(np.concatenate(single)) == set(range(count))
    assert list(iterate_batches(0, 1, epoch=1)) != single
    for whole, *shards in zip(
        single, *(iterate_batches(rank, size) for rank in range(size)), strict=True
    ):
        assert sorted(np.concatenate(shards)) == sorted(whole)


def test_synchronized_batch_norm_computes_batch_norm():
    class DuplicatedWorld(World):  # Two processes that hold the same images.
        def sum(self, tensor):
            return 2 * tensor

    generator = torch.Generator().manual_seed(0)
    x = (20 + torch.randn(3, 4, 5, 2, generator=generator)).requires_grad_()
    gradient = torch.randn(3, 4, 5, 2, generator=generator)
    plain, shared = torch.nn.BatchNorm2d(4), torch.nn.BatchNorm2d(4)
    synchronize_batch_norm(shared, DuplicatedWorld(CPU))
    results = []
    for y in (plain(torch.cat([x, x])), shared(x).repeat(2, 1, 1, 1)):
        results.append((y, torch.autograd.grad(y, x, gradient.repeat(2, 1, 1, 1))))
    torch.testing.assert_close(*results)
    torch.testing.assert_close(shared.state_dict(), plain.state_dict())


def test_with_balanced_classes_the_loss_is_smoothed_cross_entropy():
    logits = torch.randn(9, 4, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(9) % 4
    expected = F.cross_entropy(logits, labels, label_smoothing=0.2, reduction="sum")
    torch.testing.assert_close(
        compute_adjusted_loss(logits, labels, torch.full((4,), 0.25), 0.2), expected
    )


def test_with_imbalanced_classes_an_uninformative_image_favours_none():
    labels = torch.tensor([0] * 90 + [1] * 9 + [2])
    logits = torch.zeros(3, requires_grad=True)
    compute_adjusted_loss(logits.expand(100, 3), labels, labels.bincount() / 100, 0.2).backward()
    assert logits.grad.abs().max() < 1e-4


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [((6, 1), torch.float32), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)],
)
def test_precision_depends_on_compute_capability(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert select_precision("auto", torch.device("cuda")) == dtype


@pytest.mark.parametrize(("has_bf16", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_precision_depends_on_the_cpus_instructions(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert select_precision("auto", CPU) == dtype


def test_float16_recovers_from_overflow_and_restores_its_scale(photos, small_options):
    plan = build_plan(open_dataset(photos), TrainConfig(**small_options, precision="float16"), None)
    trainer, saves = Trainer(plan, World(CPU)), []
    trainer.step.scaler = torch.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-32)
    trainer.fit(saves.append)
    first, last = trainer.progress.history
    assert last["train_loss"] < first["train_loss"]
    resumed = Trainer(plan, World(CPU))
    resumed.restore_state(saves[-1])
    assert resumed.step.scaler.get_scale() == 2.0**8


def test_a_step_does_nothing_that_a_cuda_graph_cannot_capture(photos, small_options):
    class OperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            name = operation.overloadpacket.__name__
            # lift_fresh is `torch.tensor(...)`: a copy from the host, unless it is a scalar.
            operations.add("scalar" if name == "lift_fresh" and result.ndim == 0 else name)
            return result

    operations, augmentation = set(), {"flip": True, "zoom": 0.1, "rotate": 5, "cutout": 0.2}
    for model in PRESETS:
        options = TrainConfig(
            **small_options | {"model": model, "set": augmentation | {"grow": 0.5}}
        )
        trainer = Trainer(build_plan(open_dataset(photos), options, None), World(CPU))
        batch = next(trainer.loader.iterate_epoch(0, 0, 1))
        with OperationRecorder():
            trainer._train_batch(trainer.plan.compute_image_size(0), *batch)
    assert {"convolution_backward", "upsample_bilinear2d"} <= operations
    assert not operations & {
        "_local_scalar_dense",
        "nonzero",
        "masked_select",
        "equal",
        "lift_fresh",
    }


def test_gpu_settings_are_restored(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    with configure_cuda(CPU, deterministic=True):
        assert torch.are_deterministic_algorithms_enabled()
    with configure_cuda(CPU, deterministic=False):
        assert torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    assert torch.utils.deterministic.fill_uninitialized_memory


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_a_cuda_graph_gives_the_weights_of_ordinary_steps(photos, small_options, precision, caplog):
    small_options |= {"device": "cuda", "epochs": 4, "precision": precision}
    runs = [
        lookthem.train(photos, **small_options, cuda_graph=graph).path for graph in (True, False)
    ]
    graphed, plain = ((run / "model.safetensors").read_bytes() for run in runs)
    assert "could not be captured" not in caplog.text
    assert graphed == plain


def test_a_gpu_run_is_checked_against_the_gpus_memory(photos, small_options, monkeypatch):
    config = build_plan(open_dataset(photos), TrainConfig(**small_options), None).config
    properties = SimpleNamespace(total_memory=10**7)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    world = World(torch.device("cuda"), size=1000, local_size=1000)  # Each has its own GPU.
    check_parameter_memory(config, world)
    properties.total_memory = 10**4
    with pytest.raises(lookthem.LookThemError, match="GB of GPU memory"):
        check_parameter_memory(config, world)


def test_the_training_loss_is_plain_cross_entropy(photos, small_options):
    plan = build_plan(open_dataset(photos), TrainConfig(**small_options, precision="float32"), None)
    trainer = Trainer(plan, World(CPU))
    torch.nn.init.normal_(trainer.model.head.weight)
    images, labels = torch.randn(12, 3, 16, 16), torch.arange(12) % 3
    expected = F.cross_entropy(trainer.model(images), labels)
    trainer.step(images, labels)
    torch.testing.assert_close(trainer.step.totals[0], expected)
