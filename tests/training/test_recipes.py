import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lookthem.models.classifier import ImageClassifier
from lookthem.training.recipes import Recipe, select_image_size, select_recipe


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    count=st.integers(2, 300_000),
    native=st.tuples(st.integers(1, 5000), st.integers(1, 100)),
    channels=st.sampled_from([1, 3]),
    epochs=st.none() | st.integers(1, 1000),
)
def test_any_data_set_gets_a_model_and_a_stable_recipe(count, native, channels, epochs):
    size = select_image_size(native)
    architecture, recipe = select_recipe(
        (count, *size, channels), is_mirror_safe=True, epochs=epochs
    )
    ImageClassifier(architecture, 2, channels, size)
    assert recipe.epochs == epochs or epochs is None
    assert recipe.learning_rate * recipe.weight_decay < 0.05


@pytest.mark.parametrize(
    "change", [{"epochs": 0}, {"learning_rate": float("nan")}, {"momentum": 1.0}, {"shift": -1}]
)
def test_a_bad_setting_is_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Recipe(**{"epochs": 1, "batch_size": 2} | change)
