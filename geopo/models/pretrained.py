"""A model as Hugging Face holds it: config, tokenizer, stop tokens and weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from geopo import sharding
from geopo.errors import GeopoError, first_line
from geopo.models import tiny
from geopo.models.architecture import Architecture, build_config
from geopo.models.decoder import Decoder, Params
from geopo.models.files import Tensors, model_folder, read_json
from geopo.models.weights import placed, random_weights, stored_weights


@dataclass(frozen=True)
class Pretrained:
    name: str
    config: Any
    architecture: Architecture
    tokenizer: Any
    generation: dict[str, Any]

    @classmethod
    def open(cls, name: str, overrides: Mapping[str, Any] | None = None) -> Pretrained:
        """Reads all but the weights, so that an unusable model is refused before they download."""
        if name == "tiny":
            config = build_config(tiny.CONFIG, overrides or {})
            return cls(name, config, Architecture.from_config(config), tiny.byte_tokenizer(), {})
        folder = model_folder(name, weights=False)
        config = build_config(read_json(folder / "config.json"), overrides or {})
        architecture = Architecture.from_config(config)
        path = folder / "generation_config.json"
        generation = read_json(path) if path.exists() else {}
        return cls(name, config, architecture, _load_tokenizer(str(folder), config), generation)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """Every token that the config, the generation config or the tokenizer calls an end."""
        named: Any = self.config.eos_token_id, self.generation.get("eos_token_id")
        ids = np.hstack([*named, self.tokenizer.eos_token_id])
        return tuple(sorted({int(token) for token in ids if token is not None}))

    def weight_shapes(self, decoder: Decoder, dtype: Any, head: str | None = "head") -> Params:
        """Sharded over the decoder's mesh, with the language-model `head`, a `score` or none."""
        shapes = decoder.weight_shapes()
        if head != "head":
            shapes.pop("head", None)
        if head == "score":
            shapes["score"] = jax.ShapeDtypeStruct((1, self.architecture.width), dtype)
        return sharding.sharded_shapes(shapes, decoder.mesh, dtype)

    def load(
        self, decoder: Decoder, dtype: Any, seed: int = 0, head: str | None = "head"
    ) -> Params:
        shapes = self.weight_shapes(decoder, dtype, head)
        return placed(self._arrays(shapes, seed), shapes)

    def on_disk(self, seed: int = 0) -> Params:
        """The weights as arrays of which a slice is read, into NumPy, when it is asked for."""
        return self._arrays(Decoder.on_one_device(self.architecture).weight_shapes(), seed)

    def _arrays(self, shapes: Params, seed: int) -> Params:
        if self.name == "tiny":
            return random_weights(shapes, seed, self.config.initializer_range)
        return stored_weights(Tensors(model_folder(self.name)), shapes)


def _load_tokenizer(folder: str, config: Any) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config)
    except Exception as error:
        cause = first_line(error)
        raise GeopoError(f"Cannot load the tokenizer in {folder}: {cause}") from error
    if not tokenizer.encode("a", add_special_tokens=False):
        raise GeopoError(f"{folder} has no tokenizer files.")
    return tokenizer
