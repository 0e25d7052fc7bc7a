"""From a Hugging Face config to the few numbers that the decoder needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from geopo.errors import GeopoError, unknown
from geopo.models.rope import Rope

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    window: int | None
    rope: Rope
    norm_epsilon: float
    tied: bool
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    @property
    def layer_parameters(self) -> int:
        """In one layer's matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.width * (attention + 3 * self.mlp_width)

    @property
    def parameters(self) -> int:
        """In all matrices."""
        return self.layers * self.layer_parameters + (2 - self.tied) * self.vocabulary * self.width

    @classmethod
    def from_config(cls, config: Any) -> Architecture:
        """From a transformers config, as `build_config` returns it."""
        if config.hidden_act != "silu":
            raise GeopoError(f"The activation '{config.hidden_act}' is not supported, only silu.")
        if config.num_attention_heads % config.num_key_value_heads:
            raise GeopoError("The model's key-value heads do not divide its attention heads.")
        family, rope = config.model_type, config.rope_parameters
        head_size = (
            getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        )
        attention_bias = family in ("llama", "qwen3") and config.attention_bias
        context = config.max_position_embeddings
        if rope["rope_type"] == "yarn":
            context = max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
        return cls(
            vocabulary=config.vocab_size,
            width=config.hidden_size,
            mlp_width=config.intermediate_size,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size,
            context=context,
            window=_window(config),
            rope=Rope.from_parameters(rope, head_size),
            norm_epsilon=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            qk_norm=family == "qwen3",
            qkv_bias=family == "qwen2" or attention_bias,
            output_bias=attention_bias,
            mlp_bias=family == "llama" and config.mlp_bias,
        )


def build_config(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    """The transformers config for a `config.json` with the user's edits."""
    values = {**saved, **overrides}
    family = values.pop("model_type", None)
    if family not in FAMILIES:
        raise GeopoError(
            f"The architecture '{family}' is not supported, only {', '.join(FAMILIES)}."
        )
    if values.get("quantization_config"):
        raise GeopoError("Quantised weights are not supported; use the model's plain release.")
    rope = {"rope_type": "default", **_rope_parameters(saved), **_rope_parameters(overrides)}
    if not overrides.get("rope_scaling", True):
        rope["rope_type"] = "default"
    if rope["rope_type"] not in ROPE_TYPES:
        raise GeopoError(
            f"The RoPE type '{rope['rope_type']}' is not supported, only {', '.join(ROPE_TYPES)}."
        )
    if overrides.keys() & {"num_hidden_layers", "use_sliding_window", "max_window_layers"}:
        values.pop("layer_types", None)  # derived from those, and now stale

    from transformers import AutoConfig

    known = {*AutoConfig.for_model(family).to_dict(), *saved, *ROPE_KEYS, "head_dim"}
    for name in overrides.keys() - known:
        raise unknown("key in model.overrides", name, known)
    values = {name: value for name, value in values.items() if name not in ROPE_KEYS}
    try:
        return AutoConfig.for_model(family, **values, rope_parameters=rope)
    except Exception as error:
        raise GeopoError(
            f"The model's config is invalid: {' '.join(str(error).split())}"
        ) from error


def _rope_parameters(values: Mapping[str, Any]) -> dict[str, Any]:
    """Configs spell RoPE in an old and a new way, and an edit in one must beat the other."""
    for name in ("rope_parameters", "rope_scaling"):
        if not isinstance(values.get(name) or {}, Mapping):
            raise GeopoError(
                f"{name} must be a dict, such as {{'rope_type': 'yarn', 'factor': 4}}."
            )
    rope = {**(values.get("rope_parameters") or {}), **(values.get("rope_scaling") or {})}
    if "type" in rope:
        rope["rope_type"] = rope.pop("type")
    if "rope_theta" in values:
        rope.setdefault("rope_theta", values["rope_theta"])
    return rope


def _window(config: Any) -> int | None:
    if config.model_type == "mistral":
        return config.sliding_window
    kinds = set(getattr(config, "layer_types", None) or ())
    if len(kinds) > 1:
        raise GeopoError("A sliding window on only some of the layers is not supported.")
    return config.sliding_window if kinds == {"sliding_attention"} else None
