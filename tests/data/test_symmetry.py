import numpy as np
import pytest
from data_files import make_texture
from PIL import Image, ImageDraw

from lookthem.data import Preprocessing, open_dataset
from lookthem.data.symmetry import decide_mirroring


def make_arrow_images(is_mirrored, arrow_size, side=48, noise=0, opacity=1.0, is_colored=False):
    """Draw an arrow of varying size and angle at a random position on a random texture."""
    rng, arrow = np.random.default_rng(0), Image.new("L", (80, 80))
    ImageDraw.Draw(arrow).polygon(
        [(4, 34), (40, 34), (40, 10), (76, 40), (40, 70), (40, 46), (4, 46)], 255
    )
    images = []
    for seed, flip in enumerate(is_mirrored):
        size, image = round(arrow_size * rng.uniform(0.8, 1.25)), make_texture(seed, side)
        grain = rng.normal(0, noise, (side, side, 1))
        image = Image.fromarray((np.asarray(image) + grain).clip(0, 255).astype(np.uint8))
        color = tuple(rng.integers(0, 256, 3).tolist()) if is_colored else "white"
        mask = arrow.rotate(rng.uniform(-10, 10)).resize((size, size))
        mask = mask.point(lambda level: level * opacity)
        image.paste(color, tuple(rng.integers(0, side - size, 2).tolist()), mask)
        images.append(np.asarray(image)[:, :: -1 if flip else 1])
    return np.stack(images)


def tint_classes(images, labels):
    """Give each class its own colour cast, which mirroring leaves unchanged."""
    casts = 40 * (labels[:, None] >> np.arange(3) & 1)
    return (images * 0.8 + casts[:, None, None]).astype(np.uint8)


def test_digits_are_not_mirrored():
    digits = open_dataset().train.load(Preprocessing(28, 28, 1))
    decision = decide_mirroring(digits.images, digits.labels, digits.classes)
    assert str(decision) == "Mirroring is off: it changes the layout of the class 0."


@pytest.mark.parametrize(("arrow_size", "side"), [(7, 32), (20, 64), (10, 128)])
def test_mirroring_is_safe_only_if_no_label_depends_on_it(arrow_size, side):
    indices = np.arange(80)
    images = make_arrow_images(indices % 2, arrow_size, side)
    assert not decide_mirroring(tint_classes(images, indices % 2), indices % 2).is_safe
    assert decide_mirroring(tint_classes(images, indices // 40), indices // 40).is_safe


@pytest.mark.parametrize("count", [40, 240])
def test_arrows_too_faint_to_detect_are_not_mirrored(count):
    labels = np.arange(count) % 2
    images = make_arrow_images(labels, 7, side=32, noise=30, opacity=0.1)
    decision = decide_mirroring(images, labels, "ab")
    assert decision.reason == "the classes a and b may differ only by direction"


def test_randomly_colored_arrows_are_found_on_a_busy_background():
    labels = np.arange(120) % 2
    images = make_arrow_images(labels, 10, side=32, noise=40, is_colored=True)
    assert "details" in decide_mirroring(tint_classes(images, labels), labels).reason


def test_small_classes_are_not_mirrored():
    decision = decide_mirroring(make_arrow_images(np.arange(8) % 2, 12), np.arange(8) // 4)
    assert not decision.is_safe
    assert "10 images" in decision.reason


def test_one_asymmetric_class_is_found_among_many():
    labels = np.repeat(np.arange(8), 40)
    images = make_arrow_images((labels < 7) * np.arange(320) % 2, 12, side=32)
    assert decide_mirroring(tint_classes(images, labels), labels, "abcdefgh").reason.endswith("h")


@pytest.mark.parametrize(
    ("classes", "is_safe"),
    [(("turnLeft", "turnRight"), False), (("cw", "ccw"), False), (("right whale", "bright"), True)],
)
def test_class_names_that_differ_by_direction(classes, is_safe):
    images = np.stack([make_texture(seed) for seed in range(40)])
    labels = np.arange(40) % 2
    assert decide_mirroring(tint_classes(images, labels), labels, classes).is_safe == is_safe


@pytest.mark.parametrize("shape", [(1, 1, 1), (8, 200, 3)])
def test_constant_images_of_any_shape_are_symmetric(shape):
    labels = np.arange(20) % 2
    images = np.stack([np.full(shape, 50 + 100 * label, np.uint8) for label in labels])
    assert decide_mirroring(images, labels).is_safe
