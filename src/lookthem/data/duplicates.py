"""Detects exact, re-saved and resized copies of images, in O(N log N) time.

An image's signature is a thumbnail. Random-hyperplane hashes order the signatures so that similar
ones are adjacent, and only adjacent ones are compared. Saved models store signatures, so their
definition must not change.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from lookthem.data.imageset import RowView

_LUMA_SIDE, _CHROMA_SIDE = 12, 2
_LUMA_SIZE = _LUMA_SIDE**2
SIGNATURE_SIZE = _LUMA_SIZE + 2 * _CHROMA_SIDE**2
_RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32
)
_CHUNK_VALUES = 2**20
_GRADIENT = np.diff(np.eye(_LUMA_SIDE, dtype=np.float32), axis=0)
_SECOND_DIFFERENCE, _IDENTITY = _GRADIENT.T @ _GRADIENT, np.eye(_LUMA_SIDE, dtype=np.float32)
_LAPLACIAN = np.pad(
    np.kron(_SECOND_DIFFERENCE, _IDENTITY) + np.kron(_IDENTITY, _SECOND_DIFFERENCE),
    (0, SIGNATURE_SIZE - _LUMA_SIZE),
)

# A duplicate is within all of these limits. Distances are root mean squares, in grey levels.
_MAX_DISTANCE = 4.0
_MAX_PIXEL_DIFFERENCE = 12  # A larger local difference is a detail, not compression noise.
_MAX_CONTRAST_RATIO = 0.15  # Relative to the thumbnail's standard deviation.
_MAX_NEIGHBOR_RATIO = 0.12  # Relative to the distance to the nearest tenth of the data set.
_MAX_BLUR = 0.25  # The Laplacian's largest coefficient: half a variance, in thumbnail pixels.
_ANCHOR_COUNT, _MIN_NEIGHBOR_RANK = 256, 5

_HASH_TABLE_COUNT, _HASH_BITS, _WINDOW_SIZE = 12, 64, 3


def compute_signatures(images: "np.ndarray | RowView") -> np.ndarray:
    """Reduce uint8 [N, H, W, C] images to uint8 [N, SIGNATURE_SIZE] luma and chroma thumbnails."""
    count, height, width, channels = images.shape
    to_ycbcr = _RGB_TO_YCBCR if channels == 3 else np.eye(3, 1, dtype=np.float32)
    row_filter = _build_triangle_filter(height)
    # [W * C, side * 3]: filters the columns and converts the colours in one product.
    column_filter = np.kron(_build_triangle_filter(width), to_ycbcr).T
    pooling = np.repeat(np.eye(_CHROMA_SIDE, dtype=np.float32), _LUMA_SIDE // _CHROMA_SIDE, 1)
    pooling = np.kron(pooling, pooling)
    signatures = np.empty((count, SIGNATURE_SIZE), np.uint8)
    step = max(1, _CHUNK_VALUES // (height * width * channels))
    for start in range(0, count, step):
        pixels = images[start : start + step].reshape(-1, height, width * channels)
        rows = (row_filter @ pixels.astype(np.float32)).reshape(-1, width * channels)
        thumbnails = (rows @ column_filter).reshape(-1, _LUMA_SIZE, 3)
        luma = thumbnails[..., 0]
        chroma = (pooling / pooling[0].sum() @ thumbnails)[..., 1:].reshape(len(luma), -1) + 128
        signatures[start : start + step] = np.hstack([luma, chroma]).round().clip(0, 255)
    return signatures


def group_duplicates(signatures: np.ndarray) -> np.ndarray:
    """Return, for each image, the lowest index in its connected component of duplicates."""
    first, second = _find_duplicate_pairs(signatures, signatures)
    return _label_components(len(signatures), first, second)


def find_duplicates(signatures: np.ndarray, reference_signatures: np.ndarray) -> np.ndarray:
    """Return a mask of the `signatures` that have a duplicate in `reference_signatures`."""
    offset = len(reference_signatures)
    if not offset:
        return np.zeros(len(signatures), bool)
    combined = np.concatenate([reference_signatures, signatures])
    first, second = _find_duplicate_pairs(combined, reference_signatures)
    # Through other queries too: many copies of one image can fill a window of the sorted order.
    return _label_components(len(combined), first, second)[offset:] < offset


def _build_triangle_filter(length: int) -> np.ndarray:
    """Return the [_LUMA_SIDE, length] weights of an antialiased bilinear resize."""
    step = length / _LUMA_SIDE
    offsets = np.arange(length) + 0.5 - step * (np.arange(_LUMA_SIDE)[:, None] + 0.5)
    weights = (1 - np.abs(offsets) / max(step, 1)).clip(min=0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _find_duplicate_pairs(signatures: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return [2, pairs] indices that connect the duplicates. `reference` sets the tolerances."""
    rows = np.ascontiguousarray(signatures).view(f"V{SIGNATURE_SIZE}").ravel()
    _, distinct, inverse = np.unique(rows, return_index=True, return_inverse=True)
    pairs = [np.stack([np.arange(len(rows)), distinct[inverse]])]
    signatures = signatures[distinct]
    if len(signatures) < 2:
        return pairs[0]
    rng = np.random.default_rng(0)
    anchors = reference[rng.permutation(len(reference))[:_ANCHOR_COUNT]].astype(np.float32)
    hyperplanes = rng.standard_normal((SIGNATURE_SIZE, _HASH_TABLE_COUNT * _HASH_BITS), np.float32)
    center = anchors.mean(axis=0)
    tolerances, hashes = [], []
    for chunk in np.array_split(signatures, 1 + signatures.size // _CHUNK_VALUES):
        values = chunk.astype(np.float32)
        tolerances.append(_compute_tolerances(values, anchors))
        hashes.append(np.packbits((values - center) @ hyperplanes > 0, axis=1).view(">u8"))
    tolerance, hash_tables = np.concatenate(tolerances), np.concatenate(hashes).T
    for hash_table in hash_tables:
        order = np.argsort(hash_table, kind="stable")
        for gap in range(1, _WINDOW_SIZE + 1):
            first, second = order[:-gap], order[gap:]
            # Duplicates differ in few bits of any table, which is cheap to check first.
            differing_bits = np.bitwise_count(hash_tables[0, first] ^ hash_tables[0, second])
            first, second = (side[differing_bits <= _HASH_BITS // 7] for side in (first, second))
            limits = np.minimum(tolerance[first], tolerance[second])
            is_close = _compare_signatures(signatures[first], signatures[second], limits)
            pairs.append(distinct[np.stack([first[is_close], second[is_close]])])
    return np.hstack(pairs)


def _compare_signatures(first: np.ndarray, second: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return a mask of the pairs that are within their distance `limits`, apart from blur."""
    differences = first.astype(np.float32) - second
    # Resizing blurs an image, which to first order adds a multiple of its Laplacian.
    laplacians = (first.astype(np.float32) + second) @ _LAPLACIAN / 2
    blur = np.vecdot(differences, laplacians) / (np.vecdot(laplacians, laplacians) + 1)
    differences -= blur.clip(-_MAX_BLUR, _MAX_BLUR)[:, None] * laplacians
    is_close = np.vecdot(differences, differences) <= SIGNATURE_SIZE * limits**2
    return is_close & (np.abs(differences).max(axis=1) <= _MAX_PIXEL_DIFFERENCE)


def _compute_tolerances(values: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return the largest distance from each signature to a duplicate of it.

    It is smaller where many images are alike, as with digits or a fixed camera.
    """
    tolerances = np.minimum(_MAX_DISTANCE, _MAX_CONTRAST_RATIO * values[:, :_LUMA_SIZE].std(axis=1))
    rank = max(_MIN_NEIGHBOR_RANK, len(anchors) // 10)
    if rank >= len(anchors):
        return tolerances
    center = anchors.mean(axis=0)
    values, anchors = values - center, anchors - center
    squares = (anchors**2).sum(axis=1) - 2 * values @ anchors.T
    squares = np.partition(squares, rank, axis=1)[:, rank] + (values**2).sum(axis=1)
    return np.minimum(
        tolerances, _MAX_NEIGHBOR_RATIO * np.sqrt(squares.clip(min=0) / SIGNATURE_SIZE)
    )


def _label_components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return each node's lowest connected node, by union-find on whole arrays."""
    roots = np.arange(count)
    while not np.array_equal(roots[first], roots[second]):
        lower, upper = np.sort([roots[first], roots[second]], axis=0)
        np.minimum.at(roots, upper, lower)
        while not np.array_equal(roots[roots], roots):
            roots = roots[roots]
    return roots
