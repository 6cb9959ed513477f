"""Llama's decoder, with log-ratio attention in place of softmax attention."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel
from transformers.masking_utils import (
    create_causal_mask,
    create_masks_for_generate,
    packed_sequence_mask_function,
)
from transformers.modeling_layers import (
    GenericForSequenceClassification,
    GradientCheckpointingLayer,
)
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
)
from transformers.modeling_utils import slice_logits_to_keep
from transformers.models.llama.modeling_llama import (
    LlamaAttention,
    LlamaMLP,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
)
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.output_capturing import capture_outputs

from lookthem.layers import LogRatioAttention
from lookthem.layers.softmax_masks import check_all
from lookthem.ops.checks import check_shape
from lookthem.transformers.attention import CachedLogRatioAttention
from lookthem.transformers.configuration import LOG_RATIO_LAYER, SOFTMAX_LAYER, LookThemConfig
from lookthem.transformers.packing import find_sequence_starts, to_cu_seqlens

# Without this, `**kwargs` would silently discard a cache passed under the library's older name.
_accept_past_key_values = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


class LookThemDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__()
        is_softmax = config.layer_types[layer_idx] == SOFTMAX_LAYER
        attention_class = LlamaAttention if is_softmax else CachedLogRatioAttention
        self.input_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention_class(config, layer_idx)
        self.post_attention_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = LlamaMLP(config)

    def forward(self, hidden_states: Tensor, **attention_options: Any) -> Tensor:
        x = hidden_states
        x = x + self.self_attn(self.input_layernorm(x), **attention_options)[0]
        return x + self.mlp(self.post_attention_layernorm(x))


class LookThemPreTrainedModel(PreTrainedModel):
    config: LookThemConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["LookThemDecoderLayer"]  # noqa: RUF012
    _supports_sdpa = True
    _can_record_outputs = {  # noqa: RUF012
        "hidden_states": LookThemDecoderLayer,
        "attentions": LlamaAttention,
    }

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """`from_pretrained` builds on the meta device, then calls this for what it did not load."""
        super()._init_weights(module)
        if isinstance(module, LogRatioAttention):
            loaded = [
                (parameter, parameter.clone())
                for parameter in module.parameters(recurse=False)
                if getattr(parameter, "_is_hf_initialized", False)
            ]
            module.reset_positions()
            for parameter, values in loaded:
                parameter.copy_(values)


class LookThemModel(LookThemPreTrainedModel):
    """The decoder without a head."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(
            LookThemDecoderLayer(config, index) for index in range(config.num_hidden_layers)
        )
        self.norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layer_types = config.layer_types
        has_softmax = SOFTMAX_LAYER in self.layer_types
        self.rotary_emb = LlamaRotaryEmbedding(config) if has_softmax else None
        self.gradient_checkpointing = False
        self.post_init()

    @_accept_past_key_values
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """As `LlamaModel`. Training builds no cache by default, and a packed batch never does."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if False in (kwargs.get("is_causal"), getattr(self.config, "is_causal", None)):
            raise ValueError("the model type lookthem is causal, so it refuses is_causal=False")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds

        # Assisted generation exits early by lowering num_hidden_layers.
        layer_types = self.layer_types[: self.config.num_hidden_layers]
        if cache is not None:
            _check_cache(cache, layer_types)
        mask = _get_padding_mask(attention_mask, x, cache)
        boundaries = position_ids, kwargs.get("seq_idx"), kwargs.get("cu_seq_lens_q")
        starts = find_sequence_starts(x, mask, *boundaries)
        if starts is not None and cache is not None:
            raise ValueError("a batch of packed sequences cannot use a cache: pass cache=None")
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        is_checkpointed = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if use_cache and cache is None and starts is None and not is_checkpointed:
            cache = DynamicCache(config=self.config)

        cu_seqlens = None if starts is None else to_cu_seqlens(starts)
        options = {LOG_RATIO_LAYER: {"attention_mask": mask, "cu_seqlens": cu_seqlens}}
        if self.rotary_emb is not None and SOFTMAX_LAYER in layer_types:
            if position_ids is None:
                offset = 0 if cache is None else cache.get_seq_length()
                position_ids = torch.arange(x.shape[1], device=x.device)[None] + offset
            options[SOFTMAX_LAYER] = {
                "attention_mask": self._build_softmax_mask(x, attention_mask, cache, starts),
                "position_embeddings": self.rotary_emb(x, position_ids),
            }
        for layer, layer_type in zip(self.layers[: len(layer_types)], layer_types, strict=True):
            x = layer(x, cache=cache, **options[layer_type])
        return BaseModelOutputWithPast(last_hidden_state=self.norm(x), cache=cache)

    def _build_softmax_mask(
        self, x: Tensor, attention_mask: Any, cache: Cache | None, starts: Tensor | None
    ) -> Any:
        if isinstance(attention_mask, dict):
            return attention_mask[SOFTMAX_LAYER]
        is_same_sequence = (
            None if starts is None else packed_sequence_mask_function(starts.cumsum(1))
        )
        return create_causal_mask(
            config=self.config,
            inputs_embeds=x,
            attention_mask=attention_mask,
            cache=cache,
            and_mask_function=is_same_sequence,
        )


def _check_cache(cache: Cache, layer_types: list[str]) -> None:
    is_linear = [layer_type == LOG_RATIO_LAYER for layer_type in layer_types]
    if any(is_linear) and cache.is_linear[: len(is_linear)] != is_linear:
        raise ValueError(
            "the layers of cache must match config.layer_types: create it with "
            "DynamicCache(config=model.config)"
        )


def _get_padding_mask(attention_mask: Any, x: Tensor, cache: Cache | None) -> Tensor | None:
    """Boolean [B, N] for the new tokens `x`.

    `attention_mask` starts at the first cached token, and may extend to a static cache's capacity.
    """
    if isinstance(attention_mask, dict):  # from `create_masks_for_generate`
        return attention_mask.get(LOG_RATIO_LAYER)
    if attention_mask is None:
        return None
    batch_size, length = x.shape[:2]
    check_shape("attention_mask", attention_mask, (batch_size, length if cache is None else "N"))
    mask = attention_mask.to(x.device, torch.bool)
    if cache is None:
        return mask
    index = torch.arange(length, device=x.device) + cache.get_seq_length()
    check_all(index < mask.shape[1], "attention_mask must cover the cached tokens and the new ones")
    return mask[:, index]


class LookThemForCausalLM(LookThemPreTrainedModel, GenerationMixin):
    """The decoder with a language-model head."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: LookThemConfig) -> None:
        super().__init__(config)
        self.model = LookThemModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @staticmethod
    def create_masks_for_generate(**options: Any) -> Any:
        """For a static cache. The library's masks ignore padding in a call of one token."""
        arguments = options["attention_mask"], options["inputs_embeds"], options["cache"]
        masks = create_masks_for_generate(**options)
        return masks | {LOG_RATIO_LAYER: _get_padding_mask(*arguments)}

    @_accept_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """As `LlamaForCausalLM`."""
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            **kwargs,
        )
        logits = self.lm_head(slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )


class LookThemForSequenceClassification(GenericForSequenceClassification, LookThemPreTrainedModel):
    """The decoder with a linear head on each row's last token that is not padding."""

    @_accept_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutputWithPast:
        """As `LlamaForSequenceClassification`, which finds padding by `pad_token_id` alone.

        This also reads `attention_mask`, since a masked token receives nothing from the others.
        """
        tokens: Any = input_ids if inputs_embeds is None else inputs_embeds
        mask = None if tokens is None else _get_padding_mask(attention_mask, tokens, cache)
        outputs = self.model(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs
        )
        logits = self.score(outputs.last_hidden_state)
        index = torch.arange(logits.shape[1], device=logits.device).expand(len(logits), -1)
        if mask is not None:
            index = index * mask.to(index.device)
        if input_ids is not None and self.config.pad_token_id is not None:
            index = index * (input_ids != self.config.pad_token_id).to(index.device)
        logits = logits.take_along_dim(index.amax(1)[:, None, None], 1)[:, 0]
        loss = None
        if labels is not None:
            loss = self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )
