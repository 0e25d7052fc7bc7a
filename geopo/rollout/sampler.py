"""Fills a forest's empty nodes with sampled tokens."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from geopo import interrupts, sharding
from geopo.attention.paged import BLOCK, BLOCKS_AT_ONCE, Pool, Table
from geopo.errors import GeopoError
from geopo.forest import Forest
from geopo.ladder import rung
from geopo.models.decoder import Decoder, Params
from geopo.rollout.decoding import Decoding, Queries, Rows, grown_pool
from geopo.rollout.layout import decode_weights
from geopo.rollout.scheduler import Scheduler, Span
from geopo.settings import SamplerSettings

# The rest of the free memory is for logits and prefill activations.
CACHE_SHARE = 0.75
# With this many unshared tokens each, rows repay the compilation of a shape without tiles.
LONG_TAIL = 128
TPU_LANES = 128  # an array's last axis is padded to these

# Given a row's tokens and how many of them are new: the length at which it ends, if it does.
Ends = Callable[[Sequence[int], int], int | None]


class Sizes(NamedTuple):
    chunk: int  # tokens decoded between two looks by the scheduler
    max_rows: int
    min_rows: int
    decode_tile: int
    max_prefill: int
    min_prefill: int
    prefill_tile: int
    cache_growth: int  # where the demand is not known in advance


SIZES = {
    "cpu": Sizes(8, 128, 8, 4, 512, 128, 32, 2),
    "gpu": Sizes(64, 512, 32, 8, 4096, 4096, 16, 8),
    "tpu": Sizes(64, 256, 32, 8, 2048, 2048, 128, 8),
}


class Sampling(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


class Sampler:
    """Samples on this host's devices: tensor-parallel replicas, each with a cache of its own."""

    def __init__(
        self,
        decoder: Decoder,
        stop_tokens: tuple[int, ...],
        settings: SamplerSettings,
        tensor: int | None = None,
    ):
        self.trained_on, self.stop_tokens, self.settings = decoder.mesh, stop_tokens, settings
        tensor = tensor or decoder.mesh.shape["tensor"]
        mesh = sharding.replica_mesh(decoder.mesh.local_devices, tensor)
        self.decoder = replace(decoder, mesh=mesh)
        self.replicas = sharding.row_count(mesh)
        self.sizes, self.block = SIZES[sharding.platform(mesh)], BLOCK[sharding.platform(mesh)]
        self.max_rows = settings.max_rows or self.sizes.max_rows
        # These two only grow, so that compiled shapes settle after a rollout or two.
        self.pool_blocks, self.path_blocks = 0, 4 * BLOCKS_AT_ONCE

    def decode_weights(self, params: Params) -> Params:
        return decode_weights(params, self.trained_on, self.decoder)

    def session(self, params: Params, forest: Forest, sampling: Sampling) -> Session:
        return Session(self, self.decode_weights(params), forest, sampling)

    @property
    def token_bytes(self) -> int:
        """What a token takes in the cache on one device."""
        decoder, (_, heads, size) = self.decoder, self.decoder.heads_on_a_device
        if sharding.platform(decoder.mesh) == "tpu":
            size = -(-size // TPU_LANES) * TPU_LANES
        return 2 * decoder.architecture.layers * heads * size * jnp.dtype(decoder.dtype).itemsize

    def most_blocks(self) -> int:
        """How large a new cache may be, beside all that the devices hold now."""
        if self.settings.cache_tokens:
            return self.settings.cache_tokens // self.block
        free = sharding.free_bytes(self.decoder.mesh)
        blocks = int(CACHE_SHARE * free / self.token_bytes / self.block)
        coarseness = max(blocks.bit_length() - 3, 0)  # or every stray array would change the shape
        return blocks >> coarseness << coarseness


class Session:
    """Holds decode weights and a cache while a forest grows. Leaving `with` frees them."""

    def __init__(self, sampler: Sampler, weights: Params, forest: Forest, sampling: Sampling):
        self.sampler, self.weights, self.forest, self.sampling = sampler, weights, forest, sampling
        self.decoder, self.sizes = sampler.decoder, sampler.sizes
        self.decoding = Decoding(self.decoder, sampler.stop_tokens, sampling.top_k, sampling.top_p)
        self.schedulers = [
            Scheduler(forest, sampler.block, sampler.max_rows) for _ in range(sampler.replicas)
        ]
        self.pools: list[Pool] = []
        self.most_blocks, self.prefilled = sampler.most_blocks(), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        del self.weights, self.pools

    def has_room(self, parent: int, budget: int) -> bool:
        return self._path_blocks(parent, [budget]) <= self.most_blocks

    def require_room(self, parent: int, budgets: Sequence[int]) -> int:
        """The blocks of a path that goes on from a node in such segments, if the cache has them."""
        blocks, block = self._path_blocks(parent, budgets), self.sampler.block
        if blocks > self.most_blocks:
            raise GeopoError(
                f"One path takes {blocks * block} tokens in whole blocks, and would outgrow the "
                f"cache of {self.most_blocks * block}. Shorten it, or raise sampler.cache_tokens "
                "or mesh.decode_tensor."
            )
        return blocks

    def sample(
        self,
        nodes: Sequence[int],
        *,
        keep: bool = False,
        greedy: bool = False,
        on_finish: Callable[[list[int]], None] | None = None,
    ) -> None:
        """Samples until each node has stopped, used its budget or reached the model's context.

        `keep` says that the nodes will have children, so that the cache makes room for them all.
        """
        if not nodes:
            return
        schedulers = self.schedulers
        for place, index in enumerate(sorted(nodes, key=lambda i: self.forest.nodes[i].path)):
            even_share = schedulers[place * len(schedulers) // len(nodes)]
            parent = self.forest.nodes[index].path[-2]
            holders = [s for s in (even_share, *schedulers) if parent in s.held]
            self._enqueue(index, holders[0] if holders else even_share)
        self._grow_pools(max(scheduler.demand(keep) for scheduler in schedulers))
        while any(scheduler.running or scheduler.waiting for scheduler in schedulers):
            finished = self._chunk(greedy)
            if finished and on_finish:
                on_finish(finished)

    def submit(self, node: int, lane: int, first: bool) -> None:
        """Queues a node for `advance`. Those of one lane go to one replica."""
        self._enqueue(node, self.schedulers[lane % len(self.schedulers)], first)

    def advance(self, kept: Collection[int], greedy: bool, ends: Ends) -> list[int]:
        """Decodes one chunk, and returns the nodes that it finished.

        The paths to the `kept` nodes will go on later, so the cache holds them where it can.
        """
        for scheduler in self.schedulers:
            scheduler.kept = [node for node in kept if node in scheduler.held]
        demand = max(scheduler.demand_now() for scheduler in self.schedulers)
        if demand > self.schedulers[0].capacity:  # with room to spare, since each size compiles
            self._grow_pools(demand * self.sizes.cache_growth)
        return self._chunk(greedy, ends)

    def _chunk(self, greedy: bool, ends: Ends | None = None) -> list[int]:
        interrupts.check()
        self._prefill([scheduler.admit(self.sizes.chunk) for scheduler in self.schedulers])
        self._decode(0.0 if greedy else float(self.sampling.temperature), ends)
        return [node for scheduler in self.schedulers for node in scheduler.retire()]

    def _path_blocks(self, parent: int, budgets: Sequence[int]) -> int:
        nodes, block = self.forest.nodes, self.sampler.block
        lengths = [*(nodes[i].input_count for i in nodes[parent].path), *budgets]
        return sum(-(-length // block) for length in lengths) + 1  # and one for padding

    def _enqueue(self, index: int, scheduler: Scheduler, first: bool = False) -> None:
        node = self.forest.nodes[index]
        node.budget = min(node.budget, self.decoder.architecture.context - node.start)
        assert node.budget > 0, "callers leave room in the context for at least one token"
        blocks = self.require_room(node.path[-2], [node.budget])
        self.sampler.path_blocks = rung(blocks, self.sampler.path_blocks)
        scheduler.waiting.insert(0 if first else len(scheduler.waiting), index)

    def _grow_pools(self, demand: int) -> None:
        sampler, shape = self.sampler, self.decoder.architecture
        wanted = max(rung(demand + 1, 64, halves=True), sampler.pool_blocks)
        blocks = sampler.pool_blocks = min(wanted, self.most_blocks)
        if blocks - 1 == self.schedulers[0].capacity:
            return
        size = sampler.replicas, self.decoder.kv_heads, blocks * sampler.block, shape.head_size
        old: list[Pool | None] = [*self.pools] or [None] * shape.layers
        self.pools = []
        while old:  # a layer at a time, so that two whole caches never coexist
            self.pools.append(grown_pool(self.decoder, old.pop(0), size))
        for scheduler in self.schedulers:
            scheduler.grow(blocks)

    def _prefill(self, spans: list[list[Span]]) -> None:
        sizes, nodes = self.sizes, self.forest.nodes
        pieces = [_cut(replica, sizes.max_prefill) for replica in spans]
        for number in range(max(map(len, pieces))):
            interrupts.check()
            batch = [replica[number] if number < len(replica) else [] for replica in pieces]
            totals = [sum(span.length for span in piece) for piece in batch]
            self.prefilled += sum(totals)
            columns = np.zeros((3, len(batch), rung(max(totals), sizes.min_prefill)), np.int32)
            for replica, piece in enumerate(batch):
                place = 0
                for span in piece:
                    node, offset, length = span
                    tokens, positions, slots = columns[:, replica, place : place + length]
                    tokens[:] = self.forest.inputs(node)[offset : offset + length]
                    positions[:] = nodes[node].first_input + offset + np.arange(length)
                    slots[:] = self.schedulers[replica].slots(span)
                    place += length
            table = self._table(batch, columns.shape[-1], sizes.prefill_tile, ahead=0)
            inputs = sharding.put_rows((Queries(*columns), table), self.decoder.mesh)
            self.pools = self.decoding.prefill(self.weights, self.pools, *inputs)

    def _decode(self, temperature: float, ends: Ends | None) -> None:
        sizes, nodes = self.sizes, self.forest.nodes
        order = [sorted(s.running, key=lambda i: nodes[i].path) for s in self.schedulers]
        count, tile = self._decode_shape(order)
        token, position, room, offset = np.zeros((4, len(order), count), np.int32)
        slots = np.zeros((len(order), count, sizes.chunk), np.int32)
        stream = np.zeros((len(order), count, 2), np.uint32)
        places = [((r, c), i) for r, running in enumerate(order) for c, i in enumerate(running)]
        for at, index in places:
            node = nodes[index]
            span = Span(index, len(node.tokens), min(sizes.chunk, node.budget - len(node.tokens)))
            token[at], position[at] = self.forest.last_token(index), node.end - 1
            offset[at], room[at], stream[at] = span.offset, span.length, divmod(node.stream, 2**32)
            slots[at][: span.length] = self.schedulers[at[0]].slots(span)
        queries = [[Span(i, len(nodes[i].tokens), 1) for i in running] for running in order]
        table = self._table(queries, count, tile, ahead=sizes.chunk - 1)
        rows = Rows(token, position, slots, room, stream, offset)

        rows, table = sharding.put_rows((rows, table), self.decoder.mesh)
        self.pools, progress = self.decoding.decode(
            self.weights, self.pools, rows, table, temperature
        )
        taken, drawn = jax.device_get((progress.taken, progress.drawn))
        if not np.isfinite(drawn.logp[np.arange(sizes.chunk) < taken[..., None]]).all():
            raise GeopoError(
                "The model's logits are not finite. Its weights have diverged or are damaged."
            )
        for at, index in places:
            node = nodes[index]
            tokens, logp, entropy = (new[at][: taken[at]].tolist() for new in drawn)
            node.tokens += tokens
            node.logp += logp
            node.entropy += entropy
            node.stopped = node.tokens[-1] in self.decoding.stop_tokens
            if ends and (length := ends(node.tokens, len(tokens))):
                del node.tokens[length:], node.logp[length:], node.entropy[length:]
                node.stopped = True

    def _decode_shape(self, order: list[list[int]]) -> tuple[int, int]:
        """The rows of a replica, with padding, and the rows of a tile."""
        sizes, nodes, rows = self.sizes, self.forest.nodes, max(order, key=len)
        count = rung(len(rows), sizes.min_rows, halves=not self.decoding.fused)
        if not self.decoding.fused:
            # A CPU pays for padding, and for each row of a tile meeting the others' own blocks.
            distinct = sum(nodes[i].input_count for i in {i for r in rows for i in nodes[r].path})
            if distinct > max(LONG_TAIL * len(rows), sum(nodes[r].end for r in rows) / 2):
                return min(count, rung(len(rows), 1)), 1
        return count, sizes.decode_tile

    def _table(self, queries: list[list[Span]], count: int, tile: int, ahead: int) -> Table:
        window = self.decoder.architecture.window
        tiles = {
            (replica, number): scheduler.table(spans, ahead, window)
            for replica, scheduler in enumerate(self.schedulers)
            for number, spans in enumerate(_cut(queries[replica], tile))
        }
        # Wide enough for a tile of whole paths from the start: unused entries cost nothing.
        usual = self.sizes.decode_tile * self.sampler.path_blocks
        width = rung(max(entries.shape[1] for entries in tiles.values()), usual)
        columns = np.zeros((len(Table._fields), len(queries), count // tile, width), np.int32)
        for (replica, number), entries in tiles.items():
            columns[:, replica, number, : entries.shape[1]] = entries
        return Table(*columns)


def _cut(spans: Sequence[Span], size: int) -> list[list[Span]]:
    """Cuts a run of spans into pieces of `size` inputs."""
    pieces: list[list[Span]] = []
    room = 0
    for node, offset, length in spans:
        while length:
            if not room:
                pieces.append([])
                room = size
            taken = min(length, room)
            pieces[-1].append(Span(node, offset, taken))
            offset, length, room = offset + taken, length - taken, room - taken
    return pieces
