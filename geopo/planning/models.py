"""The models that a run holds on its devices, read from their `config.json` alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from geopo.errors import GeopoError
from geopo.models import tiny
from geopo.models.architecture import Architecture, build_config
from geopo.models.files import model_folder, read_json
from geopo.settings import Settings


class Consulted(NamedTuple):
    """A decoder that is not trained."""

    role: str
    architecture: Architecture
    reply_tokens: int = 0  # 0 where it only reads


@dataclass(frozen=True)
class Models:
    policy: Architecture
    consulted: tuple[Consulted, ...]
    encoder: Any  # the transformers config of a BERT embedder, if there is one

    @classmethod
    def read(cls, settings: Settings) -> Models:
        policy = _architecture(settings.model.name, settings.model.overrides)
        judge, graph, encoder = settings.judge, settings.graph, None
        consulted = [
            Consulted("reward model", _architecture(name.removeprefix("model:")))
            for name in (*settings.reward.name, *settings.reward.watch)
            if name.startswith("model:")
        ]
        if judge.model and not judge.url:
            consulted.append(Consulted("judge", _architecture(judge.model), judge.max_tokens))
        if settings.rollout.kind == "graph":
            if graph.summariser not in ("", "policy") and not graph.summariser_url:
                shape = _architecture(graph.summariser)
                consulted.append(Consulted("summariser", shape, graph.summary_tokens))
            if graph.embedder != "hashing" and not graph.embedder_url:
                if (saved := _saved_config(graph.embedder)).get("model_type") == "bert":
                    from transformers import BertConfig

                    encoder = BertConfig.from_dict(saved)
                else:
                    consulted.append(Consulted("embedder", _architecture(graph.embedder)))
        return cls(policy, tuple(consulted), encoder)


def _architecture(name: str, overrides: Mapping[str, Any] | None = None) -> Architecture:
    return Architecture.from_config(build_config(_saved_config(name), overrides or {}))


def _saved_config(name: str) -> dict[str, Any]:
    if name == "tiny":
        return tiny.CONFIG
    try:
        return read_json(model_folder(name, weights=False) / "config.json")
    except GeopoError as error:
        raise GeopoError(
            f"{str(error).rstrip('.')}. To plan, a folder with only its config.json is enough."
        ) from error
