"""Small models and images for tests."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from PIL import Image

from lookthem.checkpoint.config import ModelConfig
from lookthem.checkpoint.statistics import write_statistics
from lookthem.checkpoint.storage import read_model, save_model
from lookthem.data import ImageSet, Preprocessing
from lookthem.inference.classifier import Classifier
from lookthem.inference.metrics import Evaluation
from lookthem.models.presets import PRESETS
from lookthem.training.calibration import calibrate_classifier, extract_head_inputs
from lookthem.utils.distributed import World

CLASSES = ("cat", "007", "=1+1", "</script><img src=x onerror=alert(1)>", "crème brûlée")


def make_classifier(preset="hybrid-tiny", classes=CLASSES, shape=(24, 32, 3), seed=0, **changes):
    """An untrained model in which every layer matters, and whose predictions vary by image."""
    mean, std = (0.4, 0.5, 0.6)[: shape[2]], (0.2, 0.25, 0.3)[: shape[2]]
    architecture = replace(PRESETS[preset], **changes)
    config = ModelConfig(architecture, tuple(classes), Preprocessing(*shape, mean, std))
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = config.build_model()
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.05)
        pixels = np.stack([generate_pixels(i, shape) for i in range(16)])
        images = config.preprocessing.normalize(torch.from_numpy(pixels))
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model(images)
        features = model.eval().forward_head(model.forward_features(images), pre_logits=True)
        model.head.weight /= model.head(features).std(0)[:, None]
        model.head.bias -= model.head(features).mean(0)
    return Classifier(model, config)


def add_statistics(classifier):
    """`classifier` with the statistics of images from `generate_pixels`, of seeds below 200."""
    pixels = np.stack([generate_pixels(i, classifier.preprocessing.shape) for i in range(200)])
    images = ImageSet(pixels, np.zeros(200, int), classifier.classes, [""] * 200)
    world = World(torch.device("cpu"))
    train, extract = images.subset(np.arange(100)), partial(extract_head_inputs, classifier, world)
    _, statistics = calibrate_classifier(
        classifier, train, images, np.arange(100, 200), world, extract
    )
    return replace(classifier, statistics=statistics)


def make_evaluation(classes, labels, predicted, names=None):
    count = len(labels)
    pixels = np.zeros((count, 8, 8, 1), np.uint8)
    images = ImageSet(pixels, np.array(labels), tuple(classes), names or [""] * count)
    return Evaluation(images, np.array(predicted), np.linspace(0.5, 0.99, count), np.ones(count))


def save_classifier(directory, classifier=None, **options):
    classifier = classifier or make_classifier()
    save_model(directory, classifier.model, classifier.config, **options)
    if classifier.statistics:
        write_statistics(directory, classifier.statistics, read_model(directory)[0])
    return directory


def generate_pixels(seed, shape):
    height, width, channels = shape
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    return np.array(image)[..., :channels].copy()


def write_image(path, seed=0, size=(45, 60), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(generate_pixels(seed, (*size, 3))).save(path, **options)
    return path
