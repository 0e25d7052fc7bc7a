"""The arrays that the device programs hold only while they run, in bytes on one device."""

import math
from typing import Any

from geopo import sharding
from geopo.models import encoder
from geopo.models.decoder import Decoder
from geopo.models.logits import LOGIT_CHUNK
from geopo.models.scoring import saved_bytes
from geopo.packing import UNIT_SPACE
from geopo.rollout.sampler import Sampler

FLOAT = 4


def update(decoder: Decoder, tokens: int, remat: bool, frozen: bool) -> int:
    """The backward pass peaks in the head or in a layer, beside what the layers have saved.

    The matrices of a `frozen` base have no gradient.
    """
    shape, size = decoder.architecture, itemsize(decoder)
    fsdp, tensor = decoder.mesh.shape["fsdp"], decoder.mesh.shape["tensor"]
    # A matrix is copied where it is gathered or cast. Its gradient is whole until it is scattered.
    copy = size * (fsdp > 1 or (size != FLOAT and not frozen))

    head = shape.width * shape.vocabulary // tensor
    chunk = math.gcd(tokens, LOGIT_CHUNK[sharding.platform(decoder.mesh)])
    logits = chunk * shape.vocabulary // tensor
    # First the logits and their gradient; then that gradient, cast, and the head's.
    in_head = max(2 * logits * FLOAT, (logits + head * (not frozen)) * size)
    in_head += head * copy + _residual(decoder, tokens)

    layer = shape.layer_parameters // tensor
    # First gate, up and their product, with a gradient each; then the matrices' gradients.
    in_layer = max(_layer(decoder, tokens) + _mlp(decoder, tokens), layer * FLOAT * (not frozen))

    # XLA transposes its shards of o and down, since they are gathered along their last axis.
    stacks = shape.layers * shape.width * (shape.heads * shape.head_size + shape.mlp_width)
    transposed = stacks // (fsdp * tensor) * (size if frozen else FLOAT) * (fsdp > 1)
    return saved_bytes(decoder, tokens, remat) + transposed + max(in_head, in_layer + layer * copy)


def scoring(decoder: Decoder, tokens: int) -> int:
    """The pass for π_old or π₀, after which every device holds the scores of all rows."""
    return reading(decoder, tokens) + sharding.row_count(decoder.mesh) * UNIT_SPACE * tokens * FLOAT


def reading(decoder: Decoder, tokens: int) -> int:
    """A pass with no gradient and no head, which gathers one layer at a time."""
    gathered = decoder.architecture.layer_parameters // decoder.mesh.shape["tensor"]
    return gathered * itemsize(decoder) + _layer(decoder, tokens)


def conversion(decoder: Decoder) -> int:
    """On the way to the decode copy, a device's shards are cast, and then exchanged."""
    sharers = decoder.mesh.shape["fsdp"] * decoder.mesh.shape["tensor"]
    return 2 * decoder.architecture.parameters * itemsize(decoder) // sharers * (sharers > 1)


def sampling(sampler: Sampler) -> int:
    """A prefill's layer, or else the logits of a decoded token and their weights."""
    decoder = sampler.decoder
    logits = sampler.max_rows * decoder.architecture.vocabulary // decoder.mesh.shape["tensor"]
    return max(_layer(decoder, sampler.sizes.max_prefill), 2 * logits * FLOAT)


def encoding(config: Any) -> int:
    """A BERT layer's scores and its MLP, each before and after its nonlinearity."""
    scores = config.num_attention_heads * config.max_position_embeddings
    return encoder.ACCELERATOR_BATCH_TOKENS * 2 * (scores + config.intermediate_size) * FLOAT


def itemsize(decoder: Decoder) -> int:
    return decoder.dtype.dtype.itemsize


def _layer(decoder: Decoder, tokens: int) -> int:
    heads, kv_heads, head_size = decoder.heads_on_a_device
    attention = tokens * 2 * (heads + kv_heads) * head_size * itemsize(decoder)  # q, k, v, output
    return _residual(decoder, tokens) + attention + _mlp(decoder, tokens)


def _residual(decoder: Decoder, tokens: int) -> int:
    """The stream and its norm, at two places or with their gradients."""
    return tokens * 4 * decoder.architecture.width * itemsize(decoder)


def _mlp(decoder: Decoder, tokens: int) -> int:
    width = decoder.architecture.mlp_width // decoder.mesh.shape["tensor"]
    return tokens * 3 * width * itemsize(decoder)
