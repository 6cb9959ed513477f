"""Finding, decoding and splitting labelled images.

Decoding workers import this package, so it does not import torch. The modules that do,
`augmentation`, `separability` and `symmetry`, are imported by name.
"""

from lookthem.data.dataset import Dataset, Split
from lookthem.data.decoding import (
    UNNAMED_IMAGE,
    ImageError,
    MissingDecoderError,
    decode_image,
    open_image,
)
from lookthem.data.duplicates import SIGNATURE_SIZE
from lookthem.data.imageset import ImageSet, RowView, SkippedFile
from lookthem.data.parallel import decode_batches, log_skipped_image
from lookthem.data.preprocessing import Preprocessing
from lookthem.data.sources import open_dataset
from lookthem.data.walking import find_images
from lookthem.utils.data_options import DataOptions

__all__ = [
    "SIGNATURE_SIZE",
    "UNNAMED_IMAGE",
    "DataOptions",
    "Dataset",
    "ImageError",
    "ImageSet",
    "MissingDecoderError",
    "Preprocessing",
    "RowView",
    "SkippedFile",
    "Split",
    "decode_batches",
    "decode_image",
    "find_images",
    "log_skipped_image",
    "open_dataset",
    "open_image",
]
