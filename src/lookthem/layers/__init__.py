"""Modules built on the operators."""

from lookthem.layers.attention import LookThemAttention
from lookthem.layers.block import LookThemBlock
from lookthem.layers.log_ratio import LogRatioAttention
from lookthem.layers.mixer import mixing_map
from lookthem.layers.per_token import LookThemLayer

__all__ = ["LogRatioAttention", "LookThemAttention", "LookThemBlock", "LookThemLayer", "mixing_map"]
