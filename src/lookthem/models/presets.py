"""The named architectures. This module loads no torch."""

from dataclasses import replace

from lookthem.models.architecture import Architecture


def _define_hybrid(
    width: int, heads: int, stride: int, channels: tuple[int, ...], convolutions: tuple[int, ...]
) -> Architecture:
    mixer = Architecture(width, 1, heads, mlp_ratio=0, patch=stride + 2, stride=stride, positions=0)
    return replace(mixer, channels=channels, convolutions=convolutions, pools=(2,) * len(channels))


def _define_log_ratio(width: int, depth: int) -> Architecture:
    return Architecture(width, depth, 16, mixer="log-ratio", mixer_gain=1.0)


# By the side of the images that they are designed for. `Architecture` takes width, depth and heads.
PRESETS_BY_IMAGE_SIZE: dict[int, dict[str, Architecture]] = {
    32: {
        "one-layer": Architecture(
            96, 1, 1, mlp_ratio=4, patch=12, positions=7, per_token_weights=True
        ),
        "pure-tiny": Architecture(64, 4, 4),
        "pure-quick": Architecture(128, 4, 4, mixed_blocks=2),
        "pure-small": Architecture(128, 4, 4),
        "pure-medium": Architecture(224, 4, 7, mixed_blocks=2),
        "pure-base": Architecture(192, 4, 12, patch=7, stride=3, positions=10),
        "log-ratio-small": _define_log_ratio(128, 4),
        "hybrid-tiny": _define_hybrid(64, 4, 2, (16, 48), (1, 1)),
        "hybrid-quick": _define_hybrid(192, 12, 1, (16, 32, 96), (1, 3, 2)),
        "hybrid-small": _define_hybrid(192, 12, 1, (24, 64, 128), (1, 2, 2)),
        "hybrid-medium": _define_hybrid(256, 16, 1, (32, 64, 128), (1, 3, 3)),
        "hybrid-base": _define_hybrid(256, 16, 1, (32, 96, 192), (3, 3, 3)),
    },
    64: {
        "pure-medium-64px": Architecture(224, 4, 7, stride=8, mixed_blocks=2),
        "pure-base-64px": Architecture(192, 4, 12, patch=12, stride=6, positions=10),
        "hybrid-small-64px": _define_hybrid(256, 16, 2, (24, 48, 128), (1, 2, 3)),
        "hybrid-medium-64px": _define_hybrid(288, 9, 2, (32, 96, 160), (1, 3, 3)),
        "hybrid-base-64px": _define_hybrid(256, 16, 2, (48, 96, 192), (3, 3, 3)),
    },
}
PRESETS = {name: a for group in PRESETS_BY_IMAGE_SIZE.values() for name, a in group.items()}
