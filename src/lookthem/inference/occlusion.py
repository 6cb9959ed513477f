"""Which regions of an image support a prediction, measured by occluding them."""

import numpy as np

from lookthem.inference.classifier import Classifier

_GRID_SIZE = 12
# Each window's side and stride, in grid cells. A confident model's output saturates, and a small
# window then measures only noise. The large windows move the output out of saturation.
_WINDOWS = ((3, 1), (6, 2), (9, 3))
# Label smoothing makes a saturated output fluctuate, so only an increase in log-probability of
# more than this is evidence against the class.
_INCREASE_TOLERANCE = 0.2


def compute_evidence(classifier: Classifier, pixels: np.ndarray, class_index: int) -> np.ndarray:
    """For each grid cell, the decrease in the class's log-probability when it is occluded.

    A window's decrease is shared equally among its cells, and the window sizes are summed.
    """
    height, width, _ = pixels.shape
    grid = min(_GRID_SIZE, height), min(_GRID_SIZE, width)
    pixel_cells = np.ix_(np.arange(height) * grid[0] // height, np.arange(width) * grid[1] // width)
    fill = np.median(pixels, axis=(0, 1)).astype(np.uint8)

    def compute_log_probabilities(masks: np.ndarray) -> np.ndarray:
        results = []
        for start in range(0, len(masks), classifier.batch_size):
            occluded = masks[start : start + classifier.batch_size][:, *pixel_cells, None]
            logits = classifier.compute_logits(np.where(occluded, fill, pixels))
            logits *= classifier.config.temperature  # The tolerance is for uncalibrated logits.
            results.append(logits.log_softmax(1)[:, class_index].numpy())
        return np.concatenate(results)

    baseline = compute_log_probabilities(np.zeros((1, *grid), bool))
    evidence = np.zeros(grid, np.float32)
    for size, stride in _WINDOWS:
        masks = _build_window_masks(grid, size, stride)
        decreases = baseline - compute_log_probabilities(masks)
        decreases -= decreases.clip(-_INCREASE_TOLERANCE, 0)
        evidence += np.tensordot(decreases, masks, 1) / masks.sum(0) / size**2
    return evidence


def _build_window_masks(grid: tuple[int, int], size: int, stride: int) -> np.ndarray:
    """Boolean [windows, *grid]. Windows overhang the edges, to cover each cell equally often."""
    offsets = (np.arange(n) - np.arange(stride - size, n, stride)[:, None] for n in grid)
    rows, columns = ((offset >= 0) & (offset < size) for offset in offsets)
    return (rows[:, None, :, None] & columns[None, :, None, :]).reshape(-1, *grid)
