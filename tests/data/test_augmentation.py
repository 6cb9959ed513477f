import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lookthem.data.augmentation import augment

OPTIONS = [
    {"flip": True, "shift": 0.2},
    {"cutout": 0.4},
    {"flip": True, "shift": 0.1, "zoom": 0.2, "rotate": 20, "cutout": 0.3},
]


def make_noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def augment_images(images, seed=0, epoch=0, indices=None, **options):
    indices = torch.arange(len(images)) if indices is None else indices
    return augment(images, seed=seed, epoch=epoch, indices=indices, **options)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 20), st.integers(1, 4)),
    seed=st.integers(-(2**63), 2**64),
    epoch=st.integers(0, 10**6),
    options=st.sampled_from(OPTIONS),
)
def test_a_sample_does_not_depend_on_its_batch(shape, seed, epoch, options):
    images, part = make_noise(6, *shape), torch.tensor([4, 1])
    original = images.clone()
    whole = augment_images(images, seed, epoch, **options)
    assert whole.shape == images.shape and whole.dtype == torch.uint8
    assert torch.equal(images, original)
    assert torch.equal(
        whole[part], augment_images(images[part], seed, torch.tensor(epoch), part, **options)
    )


@pytest.mark.parametrize("options", OPTIONS)
def test_seed_epoch_and_index_each_change_the_result(options):
    images = make_noise(1, 16, 16, 3).expand(64, -1, -1, -1)
    first = augment_images(images, **options)
    assert len(first.unique(dim=0)) > 30
    for other in (
        augment_images(images, seed=1, **options),
        augment_images(images, epoch=2, **options),
    ):
        assert (other != first).flatten(1).any(1).sum() > 55


def test_no_options_change_nothing():
    images = make_noise(4, 5, 7, 3)
    assert torch.equal(augment_images(images), images)


@pytest.mark.parametrize("warp", [{}, {"rotate": 1e-6}])
def test_two_epochs_show_each_sample_both_ways(warp):
    images = make_noise(200, 4, 6, 3)
    first, second = (augment_images(images, epoch=epoch, flip=True, **warp) for epoch in (0, 1))
    assert torch.equal(first, second.flip(2))
    assert 70 < (first == images).flatten(1).all(1).sum() < 130


def test_shifts_cover_their_range_evenly():
    images = torch.zeros(3000, 16, 8, 1, dtype=torch.uint8)
    images[:, 8, 4] = 255
    places, counts = (
        augment_images(images, shift=0.125).nonzero()[:, 1:3].unique(dim=0, return_counts=True)
    )
    assert places.tolist() == [[y, x] for y in range(6, 11) for x in range(3, 6)]
    assert counts.min() > 150 and counts.max() < 250


def test_rotation_keeps_a_disc_round_in_a_wide_image():
    y, x = torch.meshgrid(torch.arange(24) - 11.5, torch.arange(48) - 23.5, indexing="ij")
    disc = (255 - 25 * torch.hypot(x, y)).clamp(min=0).to(torch.uint8)
    images = disc[None, :, :, None].expand(16, -1, -1, -1)
    assert (augment_images(images, rotate=90).int() - images).abs().max() < 10


def test_cutout_greys_a_square():
    covered = (
        augment_images(torch.zeros(200, 16, 16, 1, dtype=torch.uint8), cutout=0.25) == 127
    ).sum((1, 2))
    assert covered.max() == 16 and covered.min() >= 4
