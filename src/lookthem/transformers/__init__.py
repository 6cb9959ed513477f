"""Importing this package registers the model type `lookthem` with Hugging Face Transformers."""

from lookthem.utils.errors import import_optional

_transformers = import_optional(
    "transformers", packages="transformers", purpose="lookthem.transformers"
)

from lookthem.transformers.configuration import LookThemConfig  # noqa: E402
from lookthem.transformers.modeling import (  # noqa: E402
    LookThemForCausalLM,
    LookThemForSequenceClassification,
    LookThemModel,
)

__all__ = [
    "LookThemConfig",
    "LookThemForCausalLM",
    "LookThemForSequenceClassification",
    "LookThemModel",
]

_transformers.AutoConfig.register(LookThemConfig.model_type, LookThemConfig)
_transformers.AutoModel.register(LookThemConfig, LookThemModel)
_transformers.AutoModelForCausalLM.register(LookThemConfig, LookThemForCausalLM)
_transformers.AutoModelForSequenceClassification.register(
    LookThemConfig, LookThemForSequenceClassification
)
