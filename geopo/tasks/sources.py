"""Finds the problems that a source's name stands for."""

import itertools
import re
from collections.abc import Callable, Sequence

from etils import epath

from geopo.errors import GeopoError, unknown
from geopo.settings import DataSettings
from geopo.tasks import alfworld, generated, squad
from geopo.tasks.instructions import instructions
from geopo.tasks.libraries import read_hub, read_tfds
from geopo.tasks.problems import Problem, Problems, Required, lacking, mix
from geopo.tasks.reasoning_gym import generate
from geopo.tasks.rows import to_problems
from geopo.tasks.tables import READERS, Table, is_saved, read_table

TASKS: dict[str, Callable[[str], Problems]] = {
    "digits": generated.digits,
    "arithmetic": generated.arithmetic,
    "steps": generated.steps,
    "instructions": instructions,
    "facts": generated.facts,
    "episodes": generated.episodes,
}
NAMED_SETS = {
    "aime24": "hf:HuggingFaceH4/aime_2024@train",
    "aime25": "hf:yentinglin/aime_2025@train",
    "amc": "hf:AI-MO/aimo-validation-amc@train",
    "math500": "hf:HuggingFaceH4/MATH-500@test",
    "minerva": "hf:math-ai/minervamath@test",
    "olympiad_bench": "hf:math-ai/olympiadbench@test",
    "gsm8k": "hf:openai/gsm8k:main",
    "math": "hf:DigitalLearningGmbH/MATH-lighteval",
    "dapo_math": "hf:open-r1/DAPO-Math-17k-Processed:all@train",
}
SUITES = {"holder_suite": ("aime24", "amc", "math500", "minerva", "olympiad_bench")}
BUILT_IN = (*TASKS, *NAMED_SETS, *SUITES, *alfworld.BUILT_IN)
SCHEMES = ("hf", "tfds", "reasoning_gym", "alfworld")
SPLIT_SUFFIX = re.compile(r"(.+)@([\w\[\]:%+-]+)")
SHARD_SUFFIX = re.compile(r"-\d+-of-\d+.*")


def load_train(data: DataSettings, *, required: Required) -> Sequence[Problem]:
    """The training sources, filtered and mixed."""
    if not data.train:
        raise GeopoError("data.train names no source.")
    sets = [load_problems(s, data, split="train", required=required) for s in data.train]
    problems = mix(sets, data.weights)
    if unused := [name for name in data.filter if name not in problems.filtered_by]:
        raise GeopoError(f"data.filter names '{unused[0]}', a column of no training source.")
    return problems


def load_eval(data: DataSettings, *, required: Required) -> dict[str, Sequence[Problem]]:
    """The held-out sets by short name. Names that repeat are numbered."""
    sets: dict[str, Sequence[Problem]] = {}
    for source in data.eval:
        _refuse_shared_articles(source, data.train)
        for name, problems in _load_sets(source, data, "test", required, {}).items():
            unique = name = re.sub(r"[^\w.-]+", "_", name).strip("_")
            numbers = itertools.count(2)
            while unique in sets:
                unique = f"{name}_{next(numbers)}"
            sets[unique] = problems
    return sets


def load_problems(source: str, data: DataSettings, *, split: str, required: Required) -> Problems:
    """One source's problems. `split` holds unless the source names its own, as in `NAME@SPLIT`.

    Every problem has a prompt and the `required` keys. Only "train" is filtered.
    """
    keep = data.filter if split == "train" else {}
    return mix(list(_load_sets(source, data, split, required, keep).values()))


def check_source(source: str) -> None:
    """Refuses a missing path or an unknown name. Reads and downloads nothing."""
    name, _ = _cut_split(source)
    if name not in BUILT_IN and name.partition(":")[0] not in SCHEMES:
        _existing(name)


def is_downloaded(source: str) -> bool:
    return source.startswith(("hf:", "tfds:")) or source.partition("@")[0] in NAMED_SETS | SUITES


def _load_sets(
    source: str, data: DataSettings, split: str, required: Required, keep: dict
) -> dict[str, Problems]:
    source, named = _cut_split(source)
    sets = _load_split(source, data, named or split, required, keep, named_split=bool(named))
    return {f"{name}_{named}" if named else name: problems for name, problems in sets.items()}


def _cut_split(source: str) -> tuple[str, str]:
    """`NAME@SPLIT` as its two parts. The split is "" where none is named."""
    suffix = SPLIT_SUFFIX.fullmatch(source)
    return (suffix[1], suffix[2]) if suffix and not epath.Path(source).exists() else (source, "")


def _refuse_shared_articles(held_out: str, train: Sequence[str]) -> None:
    """A SQuAD file has splits, so it is a slip to train and evaluate on it without naming them."""
    name, split = _cut_split(held_out)
    path = epath.Path(name).expanduser()
    for other, other_split in map(_cut_split, train):
        same = epath.Path(other).expanduser().resolve() == path.resolve()
        if not same or (split and other_split) or name in BUILT_IN or not _is_one_set(path):
            continue
        if squad.is_flat(squad.flatten(read_table(path))):
            raise GeopoError(
                f"{name} is in both data.train and data.eval. To hold out whole articles, "
                "add @train to the one and @test to the other."
            )


def _load_split(
    source: str,
    data: DataSettings,
    split: str,
    required: Required,
    keep: dict,
    *,
    named_split: bool,
) -> dict[str, Problems]:
    scheme, _, name = source.partition(":")
    if source in TASKS or scheme == "reasoning_gym":
        problems = TASKS[source](split) if source in TASKS else generate(name, split)
        if missing := lacking(problems[:1], required):
            raise GeopoError(f"The task {source} has no {missing}. Does reward.name fit it?")
        return {name or source: problems}
    if source in NAMED_SETS or source in SUITES:
        sets = {}
        for member in SUITES.get(source, (source,)):
            address, _, only_split = NAMED_SETS[member].partition("@")
            chosen = split if named_split else only_split or split
            table = read_hub(address.removeprefix("hf:"), chosen)
            sets[member] = to_problems(table, DataSettings(), required, keep)
        return sets
    if source in alfworld.BUILT_IN or scheme == "alfworld":
        both = split == "test" and not named_split
        splits = {f"{scheme}_{one}": one for one in alfworld.HELD_OUT} if both else {scheme: split}
        tables = {short: alfworld.read_games(scheme, name, one) for short, one in splits.items()}
        return {
            short: to_problems(t, DataSettings(), required, keep) for short, t in tables.items()
        }
    if scheme in ("hf", "tfds"):
        table = read_hub(name, split) if scheme == "hf" else read_tfds(name, split)
        short = name.rstrip("/").rpartition("/")[2] if scheme == "hf" else name
        return {short: to_problems(table, data, required, keep)}
    # A folder's splits are its files. Those of one file are inside it.
    inner = split if named_split and _is_one_set(epath.Path(source).expanduser()) else ""
    return {
        name: mix([to_problems(_read(p, inner, required), data, required, keep) for p in shards])
        for name, shards in _find_files(source, split, named_split).items()
    }


def _is_one_set(path: epath.Path) -> bool:
    return path.exists() and (not path.is_dir() or is_saved(path))


def _read(path: epath.Path, split: str, required: Required) -> Table:
    table = squad.flatten(read_table(path))
    if squad.is_flat(table):
        return squad.select(table, split, answerable="answer" in required)
    if split:
        raise GeopoError(f"{path} has no splits, so leave out @{split}.")
    return table


def _existing(source: str) -> epath.Path:
    path = epath.Path(source).expanduser()
    if source and path.exists():
        return path
    if "/" in source or "." in source:
        raise GeopoError(f"There is no file or folder {source}.")
    raise unknown("data source", source, BUILT_IN)


def _find_files(source: str, split: str, named_split: bool) -> dict[str, list[epath.Path]]:
    """The files of each set at a path: one set, a folder of splits, or a folder of sets."""
    path = _existing(source)
    if _is_one_set(path):
        return {path.name if path.is_dir() else path.stem: [path]}
    members: dict[str, list[epath.Path]] = {}
    for child in sorted(path.iterdir()):
        is_data = child.suffix.lower() in READERS and not child.name.startswith((".", "dataset_"))
        if is_data or is_saved(child):
            name = SHARD_SUFFIX.sub("", child.stem if is_data else child.name)
            if name in members and members[name][0].suffix != child.suffix:
                raise GeopoError(f"{source} holds '{name}' in two formats. Name one file.")
            members.setdefault(name, []).append(child)
    if not members:
        raise GeopoError(f"{source} holds no data file ({', '.join(READERS)}).")
    if split in members:
        return {path.resolve().name: members[split]}
    if named_split or members.keys() & generated.SPLITS.keys():
        raise GeopoError(
            f"{source} has no split '{split}'. Add @ and one of: {', '.join(members)}."
        )
    return members
