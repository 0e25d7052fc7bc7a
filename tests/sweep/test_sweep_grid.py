import re
import subprocess
import sys

import pytest
from sweep_support import grid, parsed, tiny

import geopo
from geopo.errors import GeopoError
from geopo.experiment import resolve
from geopo.sweeping.grid import Grid

RATES = "sweep.settings.optimizer.learning_rate"


def test_runs_go_seed_by_seed_and_keep_their_names_as_the_sweep_grows():
    small = grid(f"sweep.methods=gopo,grpo sweep.seeds=1,0 {RATES}=1e-3")
    assert list(small) == [
        "gopo,learning_rate=0.001,seed=1",
        "grpo,learning_rate=0.001,seed=1",
        "gopo,learning_rate=0.001,seed=0",
        "grpo,learning_rate=0.001,seed=0",
    ]
    large = grid(f"sweep.methods=dar,grpo,gopo sweep.seeds=0,1,2 {RATES}=1,0.001")
    assert len(large) == 18 and small.items() <= large.items()


@pytest.mark.parametrize(
    ("method", "same_as"),
    [
        ("gopo", "objective.name=gopo"),
        ("tree", "rollout.kind=tree"),
        ("graphpo", "objective.name=graphpo"),
        ("x.5 sweep.overrides.x.5.objective.name=ripo", "objective.name=ripo"),
    ],
)
def test_a_run_is_what_train_would_make_of_the_same_flags(method, same_as):
    (settings,) = grid(f"sweep.methods={method} sweep.seeds=4").values()
    assert settings == resolve(tiny(f"{same_as} seed=4"))[0]


def test_a_sweep_section_is_no_part_of_a_run():
    assert resolve(tiny(f"sweep.methods=gopo sweep.seeds=3 {RATES}=1,2")) == resolve(tiny(""))


def test_beside_a_tree_an_objective_runs_on_chains_whatever_the_file_says():
    def kinds(methods):
        return [s.rollout.kind for s in grid(f"sweep.methods={methods}", "graphpo_cpu").values()]

    assert kinds("grpo,tree,graphpo") == ["chain", "tree", "graph"]
    assert kinds("grpo,ripo") == ["graph", "graph"]


def test_a_setting_goes_only_to_the_methods_that_it_can_affect():
    runs = grid(
        "sweep.methods=grpo,gopo,graphpo,low sweep.overrides.low.objective.name=gopo "
        "sweep.overrides.low.objective.mu=0.1 "
        "sweep.settings.objective.mu=1,2 sweep.settings.graph.guard=true,false"
    )
    assert [name.removesuffix(",seed=0") for name in runs] == [
        *("grpo", "gopo,mu=1.0", "gopo,mu=2.0"),
        *("graphpo,graph.guard=True", "graphpo,graph.guard=False", "low"),
    ]
    assert runs["low,seed=0"].objective["mu"] == 0.1


def test_a_flag_reaches_every_objective_that_has_it_and_a_files_value_only_its_own():
    runs = grid("sweep.methods=gspo,dapo,gopo objective.clip=0.1")
    assert [s.objective.get("clip") for s in runs.values()] == [0.1, 0.1, None]
    config = tiny("objective.clip=0.1 objective.kl=0.5 sweep.methods=grpo,tree,graphpo,dapo")
    objectives = [run.settings.objective for run in Grid(config, {}).runs]
    assert [one["clip"] for one in objectives] == [0.1, 0.1, 0.1, [0.2, 0.28]]
    assert {one["kl"] for one in objectives} == {0.5}


def test_a_file_may_use_dotted_keys_and_references_and_flags_beat_it(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import geopo\n"
        "def get_config():\n"
        "    config = geopo.load_config('tiny')\n"
        "    config.optimizer.warmup_steps = config.get_ref('steps') // 10\n"
        "    config.sweep.methods = ['wide', 'narrow']\n"
        "    config.sweep.overrides['wide'] = {'objective.clip': 0.4}\n"
        "    config.sweep.overrides['narrow'] = {'objective': {'clip': 0.1}}\n"
        "    config.sweep.settings = {'steps': [10, 20], 'optimizer.b1': [0.5]}\n"
        "    return config\n"
    )
    flags = "sweep.methods=wide sweep.settings.optimizer.b1=0 sweep.overrides.wide.objective.clip=1"
    runs = grid(flags, str(tmp_path / "mine.py")).values()
    found = [(s.optimizer.warmup_steps, s.optimizer.b1, s.objective["clip"]) for s in runs]
    assert found == [(1, 0, 1), (2, 0, 1)]


def test_any_value_gives_a_safe_name_of_its_own():
    texts = ["a b", "a_b", "a/b", "../..", "[x]*?#", "é", "", "x" * 999, "x" * 998, "$(y)\n"]
    config = geopo.load_config("tiny", {"sweep.settings": {"prompt.system": texts}})
    names = [run.name for run in Grid(config, {}).runs]
    assert len(set(names)) == len(texts)
    assert all(re.fullmatch(r"[a-z][\w.,=+-]{1,99}", name, re.ASCII) for name in names)


@pytest.mark.parametrize(
    ("flag", "values"),
    [
        ("objective.variant=linear,bounded", ["linear", "bounded"]),
        ("graph.branching=(4,2),(8,2)", [(4, 2), (8, 2)]),
        ("prompt.system=['a,b','c']", ["a,b", "c"]),
        ("steps=[1,2]", [1, 2]),
    ],
)
def test_lists_of_values(flag, values):
    assert list(*parsed(f"sweep.settings.{flag}").values()) == values


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("sweep.methods=grpo,gopoo", "Did you mean 'gopo'"),
        ("sweep.method=grpo", "Did you mean 'sweep.methods'"),
        ("sweep.seeds=0,0", "twice"),
        ("sweep.seeds=-1", "0 or more"),
        (f"{RATES}=1e-3,-1", "grpo: optimizer.learning_rate must be 0 or more"),
        (f"{RATES}=", "must be a list"),
        ("sweep.settings.learning_rate=1,2", "Did you mean 'optimizer.learning_rate'"),
        ("sweep.settings.seed=1,2", "sweep.seeds"),
        ("sweep.settings.objective.name=grpo,gopo", "sweep.methods"),
        ("sweep.methods=grpo,ripo objective.mu=1", "objective.mu applies to none"),
        ("sweep.methods=gopo sweep.overrides.gopoo.objective.mu=1", "one of sweep.methods"),
        ("sweep.methods=grpo,ppo rollout.kind=tree", "ppo: ppo cannot use segment credit"),
        ("sweep.methods=grpo,tree rollout.kind=tree", "the same experiment"),
        ("sweep.metric=rewrd", "Did you mean 'reward'"),
        ("sweep.metric=eval/digits/pass@1 data.eval=", "needs data.eval"),
        (f"sweep.seeds={','.join(map(str, range(501)))} {RATES}=1,2", "1,002 runs"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_sweep_is_refused_whole(flags, message):
    with pytest.raises(GeopoError, match=message):
        grid(flags)


@pytest.mark.parametrize("flag", ["sweep.methods=grpo,no", "reward.name=gone.py:f"])
def test_a_refusal_needs_no_jax_and_leaves_no_folder(tmp_path, flag):
    code = (
        "import sys; from geopo.cli import main\n"
        f"try: main(['sweep', '--config=tiny', '--workdir=w', '--config.{flag}'])\n"
        "except SystemExit as end: assert end.code == 1\n"
        "assert not {'jax', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert not list(tmp_path.iterdir())
