"""Resolves a config into checked settings and an objective. Needs no JAX."""

import itertools
import operator
from dataclasses import replace

from ml_collections import ConfigDict

from geopo.environments import BUILT_IN
from geopo.errors import GeopoError, unknown
from geopo.graph import MAX_NODES
from geopo.objectives import OBJECTIVES, Objective, make_objective
from geopo.schema import build
from geopo.settings import RewardSettings, Settings
from geopo.user_code import names_user_code

USUAL_CREDIT = {"chain": "group", "tree": "tree", "graph": "graphpo"}
MOST_NODES_IN_A_STEP = 2**20


def require_config(config: object) -> None:
    if not isinstance(config, ConfigDict):
        raise GeopoError("The config must be a ConfigDict, such as geopo.load_config gives.")


def resolve(config: ConfigDict) -> tuple[Settings, Objective]:
    """The settings have every shorthand spelt out, and all the objective's parameters."""
    require_config(config)
    settings = build(config.to_dict())
    parameters = dict(settings.objective)
    name = str(parameters.pop("name", "grpo"))
    if name == "graphpo":
        if settings.rollout.kind == "tree":
            raise GeopoError("objective.name=graphpo is a graph rollout, but rollout.kind is tree.")
        name, settings = "grpo", replace(settings, rollout=replace(settings.rollout, kind="graph"))
    if name not in OBJECTIVES and not names_user_code(name):
        raise unknown("objective", name, [*OBJECTIVES, "graphpo"])
    if settings.credit.name == "auto":
        credit = replace(settings.credit, name=USUAL_CREDIT[settings.rollout.kind])
        settings = replace(settings, credit=credit)
    length_limit = settings.response_tokens
    if settings.environment.name:
        _check_environment(settings)
        if not settings.data.train:
            settings = replace(settings, data=replace(settings.data, train=("episodes",)))
        if settings.rollout.kind == "chain" and settings.credit.unit == "episode":
            length_limit *= settings.environment.turns
    objective = make_objective(name, **parameters).with_length_limit(length_limit)
    _check_credit(settings, objective)
    _check_sizes(settings)
    return replace(settings, objective={"name": name, **objective.parameters()}), objective


def idle_settings(settings: Settings, objective: Objective) -> list[str]:
    """Notes on choices that can have no effect in this run."""
    notes = []
    if settings.train.updates * settings.train.epochs == 1 and objective.idle_settings():
        keys = ", ".join(f"objective.{name}" for name in objective.idle_settings())
        notes.append(
            f"With one update a rollout every ratio is 1, so {keys} can have no effect. "
            "Raise train.updates."
        )
    if settings.response_tokens != settings.rollout.max_new_tokens:
        notes.append(
            f"graph.segment_tokens makes the length limit {settings.response_tokens}, in place of "
            "rollout.max_new_tokens."
        )
    layers, turns = len(settings.graph.branching), settings.environment.turns
    if settings.environment.name and settings.rollout.kind != "chain" and layers < turns:
        notes.append(
            f"graph.branching has {layers} layers, so turns {layers + 1} to {turns} have no "
            "siblings, and get an advantage only where states merge."
        )
    alone = set(settings.branching) == {1} and not settings.rollout.token_budget
    if alone and objective.uses_rewards and not objective.needs_values:
        notes.append("With one response to a prompt, every advantage is 0.")
    return notes


def _check_environment(settings: Settings) -> None:
    name, evaluation = settings.environment.name, settings.eval
    if name not in BUILT_IN and not names_user_code(name):
        raise unknown("environment", name, BUILT_IN)
    sets = [evaluation, *map(evaluation.for_set, evaluation.sets)]
    single_turn = {
        "reward.name": settings.reward.name != RewardSettings().name,
        "reward.weights": settings.reward.weights,
        "reward.watch": settings.reward.watch,
        "judge.model": settings.judge.model,
        "eval.reward": any(own.reward for own in sets),
        "eval.win_rate": any(own.win_rate for own in sets),
    }
    if keys := [key for key, is_set in single_turn.items() if is_set]:
        raise GeopoError(f"An environment gives its own reward, so leave {keys[0]} unset.")
    if settings.rollout.token_budget:
        raise GeopoError("rollout.token_budget is for single turns. Use train.token_budget.")
    if settings.rollout.kind == "chain" and settings.credit.name != "group":
        raise GeopoError(
            f"On chains of turns, credit.name={settings.credit.name} would train only the first. "
            "Use it with rollout.kind=tree."
        )


def _check_credit(settings: Settings, objective: Objective) -> None:
    by_segment = settings.rollout.kind != "chain" or settings.credit.name != "group"
    if by_segment and not objective.takes_advantages:
        able = [name for name, kind in OBJECTIVES.items() if kind.takes_advantages]
        raise GeopoError(
            f"{objective.name} cannot use segment credit (rollout.kind={settings.rollout.kind}, "
            f"credit.name={settings.credit.name}). These can: {', '.join(able)}."
        )
    if settings.credit.name == "graphpo" and settings.rollout.kind != "graph":
        raise GeopoError("credit.name=graphpo needs the embeddings of rollout.kind=graph.")
    if settings.rollout.kind == "graph" and settings.credit.name != "graphpo":
        raise GeopoError(
            f"credit.name={settings.credit.name} takes no notice of merged states. "
            "Use it with rollout.kind=tree."
        )


def _check_sizes(settings: Settings) -> None:
    rollout = settings.rollout
    if settings.train.updates > rollout.prompts:
        raise GeopoError(
            f"train.updates={settings.train.updates} needs as many whole groups, "
            f"but rollout.prompts is {rollout.prompts}."
        )
    if rollout.kind != "chain" and not settings.graph.branching:
        raise GeopoError("graph.branching needs at least one layer.")
    nodes = sum(itertools.accumulate(settings.branching, operator.mul))
    if nodes >= MAX_NODES:
        key = "rollout.group_size" if rollout.kind == "chain" else "graph.branching"
        key += " with environment.turns" * bool(settings.environment.name)
        raise GeopoError(
            f"{key} grows {nodes:,} segments for one prompt, "
            f"which would outgrow the cache. The limit is {MAX_NODES:,}."
        )
    if nodes * rollout.prompts > MOST_NODES_IN_A_STEP:
        raise GeopoError(
            f"rollout.prompts={rollout.prompts} with {nodes:,} segments each is past the limit of "
            f"{MOST_NODES_IN_A_STEP:,} in a step."
        )
    if 0 < rollout.token_budget < 2 * settings.response_tokens:
        raise GeopoError(
            f"rollout.token_budget={rollout.token_budget} cannot pay for two responses of "
            f"{settings.response_tokens} tokens."
        )
