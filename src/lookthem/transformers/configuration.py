"""The configuration of the model type `lookthem`."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import LlamaConfig

LOG_RATIO_LAYER, SOFTMAX_LAYER = "linear_attention", "full_attention"


@strict
class LookThemConfig(LlamaConfig):
    """Llama's configuration, with log-ratio attention by default in every layer.

    Args:
        layer_types: For each layer, "linear_attention" (log-ratio attention) or "full_attention"
            (Llama's softmax attention, to which the rotary and key-value options apply).
    """

    model_type = "lookthem"
    base_model_tp_plan = None  # type: ignore[assignment]
    base_model_pp_plan = None  # type: ignore[assignment]
    # The cache's name for the number of tensors in the state of `LogRatioAttention.decode`.
    number_of_conv_states = 3

    hidden_size: int = 768
    intermediate_size: int = 2048
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    layer_types: list[str] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.layer_types is None:
            self.layer_types = [LOG_RATIO_LAYER] * self.num_hidden_layers
        super().__post_init__(**kwargs)

    def validate_supported_layer_types(self) -> None:
        """`strict` calls each method whose name starts with `validate_`."""
        if not set(self.layer_types or ()) <= {LOG_RATIO_LAYER, SOFTMAX_LAYER}:
            raise ValueError(
                f"layer_types must contain only {LOG_RATIO_LAYER!r} and {SOFTMAX_LAYER!r}, "
                f"got {self.layer_types}"
            )
