"""Measure a model's unfamiliar-image flag and its calibration, on test images.

    python benchmarks/unfamiliarity.py MODEL DATA UNRELATED_DIRECTORY [UNRELATED_DIRECTORY ...]

DATA is the model's own data set, whose test split is used.
"""

import argparse

import numpy as np
from PIL import Image

import lookthem
from lookthem.data import find_images, open_dataset


def sample_indices(total: int, count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(total)[:count])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("unrelated", nargs="+")
    parser.add_argument("--familiar-count", type=int, default=2000)
    parser.add_argument("--unrelated-count", type=int, default=200, help="from each directory")
    arguments = parser.parse_args()
    classifier = lookthem.load(arguments.model)
    test = open_dataset(arguments.data).test.load(classifier.preprocessing, classifier.classes)
    test = test.subset(sample_indices(len(test), arguments.familiar_count))
    predictions = classifier.predict(Image.fromarray(x.squeeze()) for x in test.images[:])
    accuracy = np.mean([classifier.classes.index(p.label) for p in predictions] == test.labels)
    confidence = np.mean([p.probability for p in predictions])
    familiar = np.array([p.unfamiliarity for p in predictions])
    print(
        f"{arguments.model}: {len(test)} test images, accuracy {accuracy:.1%}, "
        f"mean confidence {confidence:.1%}, flagged {(familiar > 1).mean():.1%}"
    )
    for directory in arguments.unrelated:
        paths = np.array([*find_images([directory])])
        paths = paths[sample_indices(len(paths), arguments.unrelated_count)].tolist()
        scores = np.array([p.unfamiliarity for p in classifier.predict(paths)])
        auroc = (np.sign(scores[:, None] - familiar).mean() + 1) / 2
        print(f"  {directory}: AUROC {auroc:.3f}, flagged {(scores > 1).mean():.1%}")


if __name__ == "__main__":
    main()
