"""A language model on a mesh, ready to sample. Weights are passed in, so they are never stale."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from geopo.attention.trial import try_kernels
from geopo.forest import Forest
from geopo.models.decoder import Decoder, compute_dtype
from geopo.models.meshes import make_mesh, with_decode_tensor
from geopo.models.pretrained import Pretrained
from geopo.rollout.sampler import Sampler, Session
from geopo.settings import Settings


class Completion(NamedTuple):
    tokens: list[int]
    text: str
    truncated: bool


class Policy:
    def __init__(self, model: Pretrained, settings: Settings, devices: Any = None):
        self.model, self.context = model, model.architecture.context
        self._next_problem = settings.prompt.next_problem
        shape, dtype = model.architecture, compute_dtype(settings.model.dtype)
        sizes = with_decode_tensor(settings.mesh, shape, dtype, devices)
        self.decoder = Decoder(shape, make_mesh(sizes, shape, devices), dtype)
        self.sampler = Sampler(
            self.decoder, model.stop_tokens, settings.sampler, sizes.decode_tensor
        )
        for decoder in (self.decoder, self.sampler.decoder):
            if decoder.dtype == jnp.bfloat16:
                all_hosts = decoder.mesh.is_multi_process
                try_kernels(decoder.heads_on_a_device, shape.window, all_hosts=all_hosts)

    def completion(self, forest: Forest, node: int) -> Completion:
        """The response that ends at a node. Its text leaves out the stop token.

        A base model may run on into a problem that it invents. The text ends before that.
        """
        tokens, stopped = forest.response(node), forest.nodes[node].stopped
        text = self.text(tokens[:-1] if stopped else tokens)
        start = len(text) - len(text.lstrip())
        if self._next_problem and (end := text.find(self._next_problem, start)) >= 0:
            return Completion(tokens, text[:end].rstrip(), False)
        return Completion(tokens, text, not stopped)

    def text(self, tokens: Sequence[int]) -> str:
        return self.model.tokenizer.decode(tokens, skip_special_tokens=True)

    def complete(
        self,
        session: Session,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        streams: Sequence[int] | None = None,
        samples: int = 1,
    ) -> list[Completion]:
        """`samples` completions of each prompt in turn; greedy, unless there are random `streams`.

        A prompt that fills the context is not cut. Its completions are empty and truncated.
        """
        forest = session.forest
        fitting = [i for i, prompt in enumerate(prompts) if len(prompt) < self.context]
        roots = forest.add_prompts(
            [prompts[i] for i in fitting], [streams[i] if streams else 0 for i in fitting]
        )
        leaves = {
            i * samples + sample: forest.branch(root, max_tokens)
            for i, root in zip(fitting, roots, strict=True)
            for sample in range(samples)
        }
        session.sample(list(leaves.values()), greedy=streams is None)
        return [
            self.completion(forest, leaves[i]) if i in leaves else Completion([], "", True)
            for i in range(len(prompts) * samples)
        ]
