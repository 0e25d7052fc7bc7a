"""Checks the hardware at hand with random models, and prints a line for each check."""

import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import geopo
from geopo import hosts, runtime
from geopo.attention import trial
from geopo.attention.kernels import VERDICTS, Shape
from geopo.errors import GeopoError, first_line
from geopo.models.decoder import Decoder, Params, compute_dtype
from geopo.models.pretrained import Pretrained
from geopo.workdir import Workdir, reporting

HEADS = (28, 4, 128), (9, 3, 64)  # Qwen2.5-7B's and SmolLM2-135M's
FLOAT32_TOLERANCE = 1e-4
# Of the gradient's norm, and of how far the step before moved the log-probabilities.
STEP_TOLERANCE = 0.02
# Between the sampler's log-probabilities and the update's. Several times bfloat16's rounding.
GAP_TOLERANCE = 0.1

OBJECTIVE = "cispo"  # whose gradient, unlike GRPO's, does not jump at the clip
EPOCHS = 2
ADAM = {"learning_rate": 1e-3, "b1": 0.9, "b2": 0.95, "eps": 1e-4}  # ε hides rounding noise
LENGTH = 64  # holds a small run's prompt and response
# Eight layers of Qwen3-1.7B's shape, which train on one device of 16 GiB.
LARGE = {
    "vocab_size": 32768,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "initializer_range": 0.02,
}


class Outcome(NamedTuple):
    passed: bool
    detail: str


def selftest(workdir: str | None) -> None:
    """Every host calls this. Raises on all of them if a check fails on any."""
    runtime.configure()
    kinds = Counter(device.device_kind for device in jax.devices())
    devices = ", ".join(f"{count} × {kind}" for kind, count in kinds.items())
    dtype = jnp.dtype(compute_dtype("auto"))
    _print(
        "",
        "hardware",
        f"{devices} on {jax.process_count()} host(s); {dtype}, JAX {jax.__version__}",
    )
    failed = []

    def check(name: str, work: Callable[[], Outcome]) -> None:
        outcomes = hosts.gather(partial(_caught, work))
        host = next((i for i, outcome in enumerate(outcomes) if not outcome.passed), 0)
        passed, detail = outcomes[host]
        _print("ok" if passed else "FAILED", name, f"host {host}: {detail}" if host else detail)
        failed.extend([] if passed else [name])

    def train(name: str, settings: dict[str, Any], folder: Any) -> list[dict[str, Any]]:
        try:
            return geopo.train(geopo.load_config("tiny", settings), folder)
        except Exception as error:  # other hosts may be waiting inside, so no check can follow
            _print("FAILED", name, first_line(error))
            raise GeopoError(f"The selftest stopped at '{name}': {first_line(error)}") from error

    with _new_folder(workdir or tempfile.gettempdir()) as folder:
        for shape in HEADS:
            check(f"attention, size {shape[-1]}", partial(_attention, shape))

        replay = _Replay(folder / "small")
        for name, steps in (("sharded step", 2), ("save and restore", 4)):
            rows = train(name, _small_run() | {"steps": steps}, replay.folder)
            check(name, _on_first(partial(replay.follow, rows[-2:])))

        settings = _timed_run()
        rows = train("speed", settings, folder / "timed")
        check("speed", _on_first(partial(_speed, settings, rows)))
    if failed:
        raise GeopoError(f"The selftest failed: {'; '.join(failed)}.")


def arbitrary(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    """A reward that differs within every group, so that all of them are trained on."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def _print(verdict: str, name: str, detail: str) -> None:
    if hosts.is_first():
        print(f"{verdict:8}{name:21}{detail}", flush=True)


def _caught(work: Callable[[], Outcome]) -> Outcome:
    try:
        return work()
    except Exception as error:
        return Outcome(False, first_line(error))


def _on_first(work: Callable[[], Outcome]) -> Callable[[], Outcome]:
    return work if hosts.is_first() else partial(Outcome, True, "")


@contextmanager
def _new_folder(parent: str) -> Iterator[Any]:
    """A subfolder that all hosts see, and that is removed with whatever was made to hold it."""
    name = hosts.gather(lambda: f"geopo-selftest-{uuid.uuid4().hex}")[0]
    folder = Workdir(Workdir(parent).path / name)
    made = [path for path in folder.path.parents if folder.is_local and not path.exists()]

    def look() -> None:
        with reporting("read", folder.path):
            if not (folder.path / "marker").exists():
                raise GeopoError(f"{parent} is not the folder that host 0 sees. Name a shared one.")

    try:
        hosts.on_first_host(folder.write, "marker", "")
        hosts.gather(look)
        yield folder.path
    finally:
        if hosts.is_first():
            with suppress(Exception):  # which would hide why the folder could not be used
                folder.path.rmtree()
                for path in made:
                    path.rmdir()


def _attention(shape: Shape) -> Outcome:
    """A run would fall back to XLA where the kernels fail. Here that counts as a failure."""
    dtype, case = compute_dtype("auto"), (shape, None)
    kernels = VERDICTS[case] = trial.kernels_for(jax.local_devices()[0], shape[-1])
    try:
        error = trial.largest_error(shape, None, dtype)
    finally:
        del VERDICTS[case]
    limit = FLOAT32_TOLERANCE if dtype == jnp.float32 else trial.TOLERANCE
    used = f"{kernels.upper()} kernels" if kernels else "plain XLA"
    return Outcome(error < limit, f"{used}, {error:.1e} from dense attention (limit {limit:g})")


def _quiet_run() -> dict[str, Any]:
    return {
        "reward.name": f"{__file__}:arbitrary",
        "objective.name": OBJECTIVE,
        "eval.every": 0,
        "log.progress": False,
        "log.tensorboard": False,
        "log.samples_every": 0,
    }


def _small_run() -> dict[str, Any]:
    """In float32, to be exact, and with rows for every device."""
    split = jax.device_count() >= 4 and jax.local_device_count() % 2 == 0
    return _quiet_run() | {
        "model.dtype": "float32",
        "mesh.tensor": 2 if split else 1,
        "rollout.prompts": max(jax.device_count(), 4),
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 16,
        "train.updates": 1,
        "train.epochs": EPOCHS,
        "train.row_tokens": LENGTH,
        "optimizer.clip_norm": 0.0,
        **{f"optimizer.{name}": value for name, value in ADAM.items()},
        "log.rollouts_every": 1,
    }


def _timed_run() -> dict[str, Any]:
    """On a CPU it is the small run's size, whose programs are compiled already."""
    brief = {"steps": 4, "train.updates": 2, "train.epochs": 1}
    brief |= {"checkpoint.every": 0, "log.rollouts_every": 0}
    if jax.default_backend() == "cpu":
        return _small_run() | brief
    return _quiet_run() | brief | {
        "model.overrides": LARGE,
        "rollout.prompts": 8 * jax.device_count(),
        "rollout.group_size": 8,
        "rollout.max_new_tokens": 256,
        "train.row_tokens": 0,
        "optimizer.learning_rate": 1e-6,
    }  # fmt: skip


def _speed(settings: dict[str, Any], rows: list[dict[str, Any]]) -> Outcome:
    """Of the fastest step, since the others may have had to compile."""
    sampling, update = (
        max(row["tokens/sampled"] / row[f"time/{part}"] for row in rows)
        for part in ("rollout", "update")
    )
    if not all(row["grad_norm"] for row in rows):  # a NaN is logged as None
        return Outcome(False, "a gradient was zero or not finite")
    if (gap := max(row["sampler_gap"] for row in rows)) > GAP_TOLERANCE:
        return Outcome(False, f"the sampler's log-probabilities are {gap:.2g} from the update's")
    model = Pretrained.open("tiny", settings.get("model.overrides"))
    shapes = Decoder.on_one_device(model.architecture).weight_shapes()
    weights = sum(x.size for x in jax.tree.leaves(shapes))
    return Outcome(
        True, f"{sampling:,.0f} tokens/s sampled, {update:,.0f} trained, with {weights:,} weights"
    )


class _Replay:
    """Trains on a run's saved rollouts again: on one device, with no packing, cache or checkpoint.

    The run's samples show its weights, since their log-probabilities must be those found here.
    """

    def __init__(self, folder: Any):
        self.folder, model = folder, Pretrained.open("tiny")
        self.decoder, self.adam = Decoder.on_one_device(model.architecture), optax.adam(**ADAM)
        self.params = self.earlier = model.load(self.decoder, jnp.float32)
        self.moments = self.adam.init(self.params)

    def follow(self, rows: list[dict[str, Any]]) -> Outcome:
        errors = []
        for row in rows:
            rollout = geopo.load_rollout(self.folder, row["step"])
            paths, starts = np.zeros((len(rollout.rows), LENGTH), np.int32), []
            for path, response in zip(paths, rollout.rows, strict=True):
                tokens = response["prompt_token_ids"] + response["token_ids"]
                path[: len(tokens)] = tokens
                starts.append(len(response["prompt_token_ids"]))
            batch = paths, np.array(starts), rollout.arrays
            *_, stale = self._step(self.earlier, self.moments, *batch)
            self.earlier, (norms, gaps) = self.params, np.zeros((2, EPOCHS))
            for i in range(EPOCHS):
                self.params, self.moments, norms[i], gaps[i] = self._step(
                    self.params, self.moments, *batch
                )
            errors.append(abs(row["grad_norm"] / norms.mean() - 1))
            if row["step"] > 1:
                errors.append(gaps[0] / float(stale))
        error, steps = np.max(errors), " and ".join(str(row["step"]) for row in rows)
        detail = f"steps {steps} are {error:.1e} from one device's (limit {STEP_TOLERANCE:g})"
        return Outcome(bool(error < STEP_TOLERANCE), detail)

    @partial(jax.jit, static_argnums=0)
    def _step(self, params: Params, moments: Any, paths: Any, starts: Any, arrays: Any) -> Any:
        """The next weights and moments, the gradient's norm, and how far off the sampler was."""
        mask = arrays["mask"]

        def loss(params: Params) -> tuple[jax.Array, jax.Array]:
            places = starts[:, None] - 1 + jnp.arange(mask.shape[-1])
            logp = jnp.take_along_axis(self._logp(params, paths), places, 1).reshape(mask.shape)
            return geopo.make_objective(OBJECTIVE)(logp, **arrays)[0], logp

        with jax.default_matmul_precision("highest"):
            gradient, logp = jax.grad(loss, has_aux=True)(params)
        changes, moments = self.adam.update(gradient, moments)
        gap = jnp.linalg.norm(jnp.where(mask, logp - arrays["old_logp"], 0))
        return optax.apply_updates(params, changes), moments, optax.tree.norm(gradient), gap

    def _logp(self, params: Params, paths: jax.Array) -> jax.Array:
        """Of every token but the first."""
        decoder, rotation = self.decoder, self.decoder.architecture.rope.at(jnp.arange(LENGTH))

        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, None]:
            return jax.nn.dot_product_attention(q, k, v, is_causal=True), None

        def layer(x: jax.Array, weights: Params) -> Any:
            return decoder.layer(weights, x, rotation, attend)

        x, _ = jax.lax.scan(layer, params["embedding"][paths], params["layers"])
        logp = jax.nn.log_softmax(decoder.final_norm(params["norm"], x) @ decoder.head(params))
        return jnp.take_along_axis(logp[:, :-1], paths[:, 1:, None], -1)[..., 0]
