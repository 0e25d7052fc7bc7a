"""Evaluates a run's checkpoint or any model, into a folder of its own."""

import dataclasses
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from geopo import hosts, runtime
from geopo.errors import GeopoError
from geopo.evaluation import store
from geopo.evaluation.evaluator import Evaluator, Results
from geopo.evaluation.leakage import readable_training_data, warn_of_overlap
from geopo.evaluation.passes import ENVIRONMENT, Pass, digest, plan
from geopo.evaluation.statistics import average
from geopo.evaluation.summary import notes, summarise
from geopo.experiment import resolve
from geopo.models.decoder import Params
from geopo.models.lora import adapter_shapes
from geopo.models.pretrained import Pretrained
from geopo.rollout.policy import Policy
from geopo.rollout.referee import open_referee
from geopo.settings import Settings
from geopo.storage import Location
from geopo.tasks import load_eval
from geopo.training.bases import SavedBase, saved_lora
from geopo.training.checkpoints import Checkpoints
from geopo.training.forking import check_same_model, fork_point
from geopo.training.saved import saved_config, saved_step
from geopo.user_code import file_of, names_user_code
from geopo.workdir import RECORD, Workdir

# Above this share of truncated responses, the length limit is much of what is being measured.
MANY_TRUNCATED = 0.25


def evaluate(
    config: ConfigDict | None = None,
    workdir: Location | None = None,
    *,
    step: int | str | None = None,
    output: Location | None = None,
) -> dict[str, Any]:
    """Evaluates the run in `workdir`, or else the config's model. Returns the summary.

    A run is taken at `step`: a number, `"best"`, or by default its newest checkpoint. Without a
    config it is evaluated under its own.
    """
    home = Workdir(workdir or ".")
    is_run = workdir is not None and (config is None or RECORD in home.names())
    if not is_run and config is None:
        raise GeopoError("Name a run's workdir, or a config.")
    if not is_run and step is not None:
        raise GeopoError("A step needs the workdir of a run.")
    settings, _ = resolve(saved_config(home) if config is None else config)
    if not settings.data.eval:
        raise GeopoError("data.eval names no set. Give one with --sets.")
    runtime.configure()
    step = None if not is_run else 0 if step == 0 else hosts.on_first_host(saved_step, home, step)
    if output is not None:
        hosts.on_first_host(store.read_identity, Workdir(output))

    with closing(open_referee(settings)) as rewards:
        needed = rewards.required_columns if settings.environment.name else ()
        sets = load_eval(settings.data, required=needed)
        policy = Policy(Pretrained.open(settings.model.name, settings.model.overrides), settings)
        passes = plan(settings, policy, sets)
        if not is_run:  # It is its own starting model.
            passes = [dataclasses.replace(run, compared=False) for run in passes]
        evaluator = Evaluator(settings, policy, passes, rewards)
        train = readable_training_data(settings.data, may_download=is_run)
        seen = warn_of_overlap(train, sets) if train else {}

        params = _weights(policy, settings, home, step)
        identity = _identity(settings, policy, passes, params, step)
        label = f"step-{step}" if is_run else Path(settings.model.name).name
        folder = Workdir(output or home.path / "eval" / f"{label}-{digest(identity)}")
        hosts.on_first_host(store.claim, folder, identity)
        baselines = evaluator.baselines(store.Store(folder, "starting_model"))
        results = evaluator.responses(
            params, step or 0, baselines, store.Store(folder, "responses")
        )

    summary = {
        "format_version": store.FORMAT_VERSION,
        "model": settings.model.name,
        "step": step,
        "seed": settings.seed,
        "folder": str(folder.path),
        "seen_in_training": seen,
        **_figures(results),
    }
    hosts.on_first_host(store.write_json, folder, store.SUMMARY, summary)
    return summary


def _weights(policy: Policy, settings: Settings, run: Workdir, step: int | None) -> Params:
    model, decoder = policy.model, policy.decoder
    name: str | None = model.name
    if step == 0 and (fork := run.read_record().get("forked_from")):
        (run, step), name = fork_point(fork), None
        check_same_model(run, model)
    if not step:
        return model.load(decoder, decoder.dtype, settings.seed)
    restore = partial(Checkpoints(run).restore, step, "params")
    if not saved_lora(run).rank:
        return restore(model.weight_shapes(decoder, decoder.dtype))
    base = SavedBase.of(run, model, name).load(decoder)
    return base.adapted(restore(adapter_shapes(decoder, base.settings)))


def _identity(
    settings: Settings, policy: Policy, passes: list[Pass], params: Params, step: int | None
) -> dict[str, Any]:
    """All that decides the saved rows. Names are not enough: a file can change under its name."""
    reward, judge = settings.reward, settings.judge
    graders = {*reward.name, *reward.watch, *(run.checker for run in passes)}
    graders.add(settings.environment.name)
    # Only where they apply, so that the other evaluations keep their folders.
    rules: dict[str, Any] = {}
    if "code" in graders:
        rules["code"] = [settings.code.seconds, settings.code.memory_mib]
    if (game := settings.environment).name:
        rules["environment"] = [game.name, game.options, game.turns, game.history, game.context]
        rules["prompt"] = dataclasses.asdict(settings.prompt)
    files = sorted({file_of(name) for name in graders if names_user_code(name)})
    return {
        "model": [settings.model.name, settings.model.overrides, policy.model.stop_tokens],
        "dtype": jnp.dtype(policy.decoder.dtype).name,
        "step": step,
        "weights": digest([int(total) for total in _checksums(params)]),
        "seed": settings.seed,
        "sets": [run.identity() for run in passes],
        "checks": [(run.checker, run.compared) for run in passes],
        "reward": [reward.name, reward.weights, reward.watch, reward.truncated],
        "reward files": [digest(Path(file).expanduser().read_bytes()) for file in files],
        "judge": [judge.model, judge.rubric, judge.max_tokens],
        **rules,
    }


@jax.jit
def _checksums(params: Params) -> list[jax.Array]:
    """Sums of bit patterns, which unlike sums of floats are the same on every mesh."""
    bits = (jnp.asarray(x, jnp.float32).view(jnp.uint32) for x in jax.tree.leaves(params))
    return [pattern.sum(dtype=jnp.uint32) for pattern in bits]


def _figures(results: Results) -> dict[str, Any]:
    sets: dict[str, dict[str, Any]] = {}
    accuracies: dict[str, list[Any]] = {}
    for run, rows in results.items():
        figures = summarise(run, rows)
        if all(row.get("failure") for row in rows):
            raise GeopoError(f"Every episode of {run.set} failed: {rows[0]['failure']}.")
        if run.set not in sets:
            for note in notes(run.set, figures):
                hosts.say(note)
            if (share := figures["means"]["truncated"]) > MANY_TRUNCATED:
                limit = f"at a limit of {run.max_tokens} tokens. --max-new-tokens raises it"
                if run.checker == ENVIRONMENT:
                    limit = "by environment.turns, environment.context or the environment itself"
                hosts.say(f"{share:.0%} of the responses to {run.set} were cut off, {limit}.")
        sets.setdefault(run.set, {})[run.decoding] = figures
        if "pass@1" in figures["scores"]:
            accuracies.setdefault(run.decoding, []).append(figures["scores"]["pass@1"])
    averages = {name: average(scores) for name, scores in accuracies.items() if len(scores) > 1}
    return {"sets": sets, "average": averages}
