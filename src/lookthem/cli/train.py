"""`lookthem train`."""

import json
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

import tyro

from lookthem.models.presets import PRESETS
from lookthem.training.config import TrainConfig
from lookthem.utils.allocator import freeze_objects, retain_freed_memory


def _parse_assignments(assignments: list[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ValueError(f"expected NAME=VALUE, not {assignment!r}")
        try:
            values[name.replace("-", "_")] = json.loads(text.lower())
        except ValueError:
            values[name.replace("-", "_")] = text
    return values


_ASSIGNMENTS = tyro.constructors.PrimitiveConstructorSpec(
    nargs="*",
    metavar="NAME=VALUE ...",
    instance_from_str=_parse_assignments,
    is_instance=lambda value: isinstance(value, dict),
    str_from_instance=lambda values: [f"{name}={value}" for name, value in values.items()],
)


@dataclass(frozen=True, kw_only=True)
class Flags(TrainConfig):
    __doc__ = TrainConfig.__doc__

    out: Annotated[str | None, tyro.conf.arg(metavar="DIR")] = None
    model: Annotated[str | None, tyro.conf.arg(metavar="{" + ",".join(PRESETS) + "}")] = None
    init: Annotated[str | None, tyro.conf.arg(metavar="MODEL")] = None
    set: Annotated[dict[str, Any], _ASSIGNMENTS] = field(default_factory=dict)


def main(data: str | None = None, /, *, options: Annotated[Flags, tyro.conf.arg(name="")]) -> None:
    """Train an image classifier. Omitted options are selected from the data.

    Args:
        data: A directory, table, archive, mnist, cifar10 or tiny-imagenet; else the bundled digits.
    """
    from lookthem.training.run import train
    from lookthem.utils.distributed import is_main_process

    freeze_objects()  # Before torch.optim imports Triton.
    retain_freed_memory()
    result = train(data, **asdict(options))
    if is_main_process():
        print(result)
