"""The options of a training run. This module loads no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from lookthem.models.architecture import Mixer
from lookthem.models.presets import PRESETS
from lookthem.utils.data_options import DataOptions
from lookthem.utils.errors import LookThemError

Precision = Literal["auto", "float32", "bfloat16", "float16"]

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 8, 1024
# The options that are fields of the architecture or the recipe.
NAMED_OVERRIDES = "mixer", "depth", "width", "heads", "activation", "epochs", "batch_size"


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DataOptions):
    """Train an image classifier. Omitted options are selected from the data.

    Attributes:
        out: The directory for the model. By default a new one under runs/.
        overwrite: Replace the model or the unfinished run in that directory.
        resume: Continue the run that the same command began.
        model: A preset's name.
        init: A model to start from: a directory, a published model's name or hf-hub:OWNER/NAME,
            which may be a timm model, as in hf-hub:timm/mobilenetv4_conv_small.e2400_r224_in1k.
        mixer: The token mixer, instead of the preset's.
        depth: Number of mixer blocks.
        width: Channels of each token.
        heads: Heads of each mixer.
        activation: relu, gelu, silu or tanh.
        image_size: Side of the square that images are resized to: 8 to 1,024 pixels.
        epochs: Passes over the training images.
        steps: An exact number of batches to train on, instead of epochs.
        batch_size: Images in a step, over all processes together.
        set: Other values of the recipe or the architecture, such as learning_rate=0.02.
        seed: Decides the initial weights, the held-out images, the order and the augmentation.
        validation: The fraction of the training images to hold out; 0 trains on them all. By
            default a tenth, up to 2,000 images, unless the data has its own validation split.
        test: Score the data's test split at the end. Turn it off while you tune.
        curves: Score the validation images after every epoch, and not just at the end.
        report: Write report.html.
        half: Store the large weights as float16, which halves the file.
        device: cpu, cuda, cuda:1, mps and so on. By default the best one present.
        precision: By default the fastest that the processor has instructions for.
        cuda_graph: On a single GPU, replay each step as a CUDA graph.
        deterministic: On a GPU, use only kernels whose results repeat exactly.
    """

    out: str | Path | None = None
    overwrite: bool = False
    resume: bool = False

    model: str | None = None
    init: str | Path | None = None
    mixer: Mixer | None = None
    depth: int | None = None
    width: int | None = None
    heads: int | None = None
    activation: str | None = None
    image_size: int | None = None

    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    set: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0

    validation: float | None = None
    test: bool = True
    curves: bool = True
    report: bool = True
    half: bool = False

    device: str = "auto"
    precision: Precision = "auto"
    cuda_graph: bool = True
    deterministic: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, low, high in (
            ("epochs", 1, 10**6),
            ("steps", 1, 10**9),
            ("batch_size", 2, 10**6),
            ("image_size", MIN_IMAGE_SIZE, MAX_IMAGE_SIZE),
            ("seed", 0, 2**32 - 1),
        ):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not low <= value <= high):
                raise LookThemError(
                    f"{name} must be an integer from {low} to {high:,}, not {value!r}."
                )
        if self.validation is not None and not 0 <= self.validation < 1:
            raise LookThemError(
                f"validation must be a fraction, from 0 to below 1, not {self.validation}."
            )
        for name, choices in (("model", tuple(PRESETS)), ("precision", get_args(Precision))):
            if (value := getattr(self, name)) not in (None, *choices):
                raise LookThemError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        if self.out == "":  # As from a shell variable that is not set.
            raise LookThemError("out is empty. Name a directory, or give . for the current one.")
        if re.search("[\ud800-\udfff]", str(self.out)):  # safetensors could not read it back.
            raise LookThemError(f"out must be a name in UTF-8, not {self.out!r}.")
        if self.steps and "epochs" in self.overrides:
            raise LookThemError("Give epochs or steps, not both.")
        if self.init is not None and self.model:
            raise LookThemError("Give init or model, not both: init brings its own architecture.")

    @property
    def overrides(self) -> dict[str, Any]:
        """Every value of the architecture or the recipe that the user has set."""
        named = {
            name: value for name in NAMED_OVERRIDES if (value := getattr(self, name)) is not None
        }
        return {**self.set, **named}
