"""The state that an unfinished run resumes from: one safetensors file, with nothing pickled."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from lookthem.checkpoint.tensors import read_tensors, write_tensors
from lookthem.utils.errors import LookThemError


@dataclass(frozen=True)
class RunState:
    """CPU `tensors` (none for a finished run), and a JSON `record` of settings and progress."""

    tensors: dict[str, Tensor]
    record: dict[str, Any]

    def write(self, path: Path) -> None:
        text = json.dumps(self.record)
        write_tensors(path, self.tensors, record=text, record_crc32=_compute_crc32(text))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            tensors, metadata = read_tensors(path)
            if "crc32" not in metadata:
                raise ValueError("it has no checksum")
            if metadata.get("record_crc32") not in (None, _compute_crc32(metadata["record"])):
                raise ValueError("its settings do not match their checksum")
            copies = {name: tensor.clone() for name, tensor in tensors.items()}
            return cls(copies, json.loads(metadata["record"]))
        except (ValueError, KeyError) as error:
            raise LookThemError(
                f"{path} is damaged ({error}). Delete it to start that run again."
            ) from error


def _compute_crc32(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def describe_differences(saved: dict[str, Any], current: dict[str, Any]) -> str:
    """A clause for each key whose value differs. Empty if none does."""
    saved, current = json.loads(json.dumps([saved, current]))  # Tuples become lists.
    return "; ".join(
        f"{name} was {_format_value(saved.get(name))} and is now {_format_value(current.get(name))}"
        for name in current | saved
        if saved.get(name) != current.get(name)
    )


def _format_value(value: object) -> str:
    text = "not set" if value is None else str(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
