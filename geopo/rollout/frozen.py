"""Models that a run consults but does not train: reward models, judges, summarisers, embedders.

Each is sharded over one host's devices, so a host uses it without waiting for the others.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from geopo import sharding
from geopo.errors import GeopoError
from geopo.forest import Forest, Unit
from geopo.models import meshes
from geopo.models.decoder import Params
from geopo.models.pretrained import Pretrained
from geopo.models.scoring import Scorer, row_lengths
from geopo.packing import UNIT_SPACE, Packed, pack
from geopo.remote import Chat, Conversation
from geopo.rollout.policy import Policy
from geopo.rollout.sampler import Sampler, Sampling, Session
from geopo.settings import PromptSettings, Settings


class FrozenModels:
    def __init__(self, settings: Settings):
        self.settings = settings

    def reward_model(self, name: str) -> Callable[[list[Conversation]], list[float | None]]:
        """Scores dialogues as transformers does, with None where one is too long."""
        policy = self._open(name, chats=True)
        config = policy.model.config
        if not any("ForSequenceClassification" in kind for kind in config.architectures or ()):
            raise GeopoError(f"{name} is no reward model: it is not ForSequenceClassification.")
        if config.num_labels != 1:
            raise GeopoError(f"The reward model {name} has {config.num_labels} labels, not 1.")
        params = policy.model.load(policy.decoder, policy.decoder.dtype, head="score")
        head = np.asarray(params["score"], np.float32)[0]

        def scores(dialogues: list[Conversation]) -> list[float | None]:
            texts = [chat_tokens(policy, dialogue, reply=False) for dialogue in dialogues]
            for tokens in texts:  # transformers reads the last token that is not padding
                while len(tokens) > 1 and tokens[-1] == config.pad_token_id:
                    tokens.pop()
            fitting = [tokens for tokens in texts if len(tokens) <= policy.context]
            values = iter((self._last_states(policy, params, fitting) @ head).tolist())
            return [next(values) if len(tokens) <= policy.context else None for tokens in texts]

        return scores

    def chat(self, name: str, max_tokens: int) -> Chat:
        policy = self._open(name, chats=True)
        # Only the decode layout is kept, so that no copy is made while the policy's cache is full.
        weights = policy.sampler.decode_weights(
            policy.model.load(policy.decoder, policy.decoder.dtype)
        )
        return partial(greedy_replies, policy, policy.sampler, weights, max_tokens)

    def embedder(self, name: str, max_tokens: int) -> DecoderEmbedder:
        policy = self._open(name, chats=False)
        params = policy.model.load(policy.decoder, policy.decoder.dtype, head=None)
        states = partial(self._last_states, policy, params)
        return DecoderEmbedder(policy.model, states, min(max_tokens, policy.context))

    def _open(self, name: str, chats: bool) -> Policy:
        model = Pretrained.open(name)
        if chats and not model.tokenizer.chat_template:
            raise GeopoError(f"The tokenizer of {name} has no chat template.")
        mesh = meshes.consulted_mesh(self.settings.mesh, model.architecture)
        settings = replace(self.settings, mesh=mesh, prompt=PromptSettings())
        return Policy(model, settings, jax.local_devices())

    def _last_states(self, policy: Policy, params: Params, texts: list[list[int]]) -> np.ndarray:
        """The final hidden state at each text's last token."""
        forest, mesh = Forest(), policy.decoder.mesh
        # That state is the one that would predict a further token.
        for root in forest.add_prompts(texts, [0] * len(texts)):
            forest.units.append(Unit((forest.add(root, [0]),), group=0, prompt=0))
        rows, lengths = sharding.row_count(mesh), row_lengths(self.settings.train, mesh)
        batches = pack(forest, range(len(texts)), rows, lengths, 8 * UNIT_SPACE)
        scorer = Scorer(policy.decoder)
        outputs = [_first_states(scorer, params, sharding.put_rows(b, mesh)) for b in batches]
        states = np.zeros((len(texts), policy.model.architecture.width), np.float32)
        for packed, output in zip(batches, jax.device_get(outputs), strict=True):
            states[packed.units[packed.lengths > 0]] = output[packed.lengths > 0]
        return states


class DecoderEmbedder:
    """Pools at the last token. A text that is too long loses its start, not its end."""

    def __init__(
        self, model: Pretrained, states: Callable[[list[list[int]]], np.ndarray], max_tokens: int
    ):
        self._tokenizer, self._states, self._max_tokens = model.tokenizer, states, max_tokens
        self._tokenizer.truncation_side = "left"
        self.tokens_read = 0

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        ids = self._tokenizer(list(texts), truncation=True, max_length=self._max_tokens)[
            "input_ids"
        ]
        self.tokens_read += sum(map(len, ids))
        states = self._states([tokens or [0] for tokens in ids])
        states[[not tokens for tokens in ids]] = 0  # an empty text merges with nothing
        return states / np.maximum(np.linalg.norm(states, axis=-1, keepdims=True), 1e-12)


def chat_tokens(policy: Policy, conversation: Conversation, reply: bool) -> list[int]:
    tokenizer = policy.model.tokenizer
    text = tokenizer.apply_chat_template(
        conversation, tokenize=False, add_generation_prompt=reply, enable_thinking=False
    )
    return tokenizer.encode(text, add_special_tokens=False)


def greedy_replies(
    policy: Policy,
    sampler: Sampler,
    weights: Params,
    max_tokens: int,
    conversations: list[Conversation],
) -> list[str | None]:
    """From decode `weights`, in a cache of its own. None where a prompt fills the context."""
    prompts = [chat_tokens(policy, conversation, reply=True) for conversation in conversations]
    with Session(sampler, weights, Forest(), Sampling()) as session:
        return [c.text if c.tokens else None for c in policy.complete(session, prompts, max_tokens)]


@partial(jax.jit, static_argnums=0)
def _first_states(scorer: Scorer, params: Params, packed: Packed) -> jax.Array:
    states = scorer.trained_states(params, packed)[:, : packed.units.shape[1]]
    return scorer.decoder.constrain(states.astype(jnp.float32), PartitionSpec())
