"""What a sweep does with its folder and says in its table. Training is made up here."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats
from sweep_support import MadeUpTraining, flags, tiny

import geopo
from geopo.cli import main
from geopo.errors import GeopoError
from geopo.reporting.intervals import difference_interval, mean_interval
from geopo.sweeping import loop
from geopo.sweeping.worker import Worker

TWO = "steps=4 sweep.methods=grpo,gopo sweep.seeds=0,1"


@pytest.fixture(autouse=True)
def training(monkeypatch):
    monkeypatch.setattr(Worker, "train", made_up := MadeUpTraining())
    monkeypatch.setattr(loop, "report", lambda runs, output: output)  # for speed
    return made_up


@pytest.mark.parametrize("sizes", [(2, 2), (3, 3), (2, 7)])
def test_intervals_are_scipys(sizes):
    random = np.random.default_rng(sizes)
    ours, theirs = random.normal(1, 2, sizes[0]).tolist(), random.normal(0, 1, sizes[1]).tolist()
    one = stats.ttest_1samp(ours, 0).confidence_interval()
    two = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    np.testing.assert_allclose(mean_interval(ours)[1:], one)
    np.testing.assert_allclose(difference_interval(ours, theirs)[1:], two)


def test_the_table(tmp_path, training):
    means = {"gspo": 0.5, "gopo": 0.51, "ripo": 0.8, "dar": 0.3}
    training.score = lambda s: means[s.objective["name"]] + (s.seed - 1) / 100
    results = geopo.sweep(tiny(f"sweep.methods={','.join(means)} sweep.seeds=0,1,2"), tmp_path)
    columns = results.columns()
    # t is 4.303 for two degrees of freedom, and 2.776 for four.
    assert columns["Mean"][0] == "50.0 [47.5, 52.5]"
    assert columns["Difference"][:3] == ["", "+1.0 [-1.3, 3.3]", "+30.0 [27.7, 32.3]"]
    assert columns["Verdict"] == ["", "cannot be told from gspo", "above gspo", "below gspo"]
    assert (columns["Before"][0], columns["Tokens"][0]) == ("25.0", "540")
    assert results.best.name == "ripo,seed=2"
    assert (tmp_path / "results.txt").read_text() == f"{results}\n"


def test_one_seed_claims_nothing_and_like_is_compared_with_like(tmp_path, training):
    training.score = lambda s: s.optimizer.b1 + 0.2 * (s.objective["name"] == "gopo")
    config = tiny("sweep.methods=grpo,gopo sweep.settings.optimizer.b1=0.1,0.7")
    results = geopo.sweep(config, tmp_path)
    assert results.columns()["Difference"] == ["", "+60.0", "+20.0", "+20.0"]
    assert results.columns()["Verdict"][3] == "cannot be told from grpo, b1=0.7"
    assert "One seed gives no interval" in str(results) and "[" not in str(results)


def test_a_users_own_reward_ranks_its_runs(tmp_path):
    (file := tmp_path / "mine.py").write_text("raise RuntimeError('only a run may load this')")
    config = tiny(f"reward.name={file}:f")
    assert geopo.sweep(config, tmp_path).metric == "eval/digits/reward"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sweep.settings.data.train=digits,gone.jsonl@train", "no file or folder gone.jsonl"),
        ("sweep.settings.data.eval=digits,digit", "Did you mean 'digits'"),
        ("prompt.shots=1 prompt.shots_from=gone.csv", "no file or folder gone.csv"),
        ("sweep.settings.reward.name=math,gone.py:f", "no file gone.py"),
        ("reward.watch=exac", "Did you mean 'exact'"),
        ("eval.sets.digits.reward=gone.py:f", "no file gone.py"),
        ("environment.name=gone.py:Game", "no file gone.py"),
        ("reward.name=code code.runner=gone.py:run", "no file gone.py"),
    ],
)
def test_a_missing_input_is_refused_before_any_run(tmp_path, training, change, message):
    with pytest.raises(GeopoError, match=message):
        geopo.sweep(tiny(change), tmp_path / "w")
    assert not training.started and not (tmp_path / "w").exists()


def test_only_the_files_that_will_be_read_must_exist(tmp_path, training):
    (file := tmp_path / "rows.jsonl").touch()
    sources = f"{file},hf:some/set@train,gsm8k,steps@validation"
    config = tiny(f"data.train={sources} data.eval=gone.jsonl eval.every=0")
    geopo.sweep(config, tmp_path / "w")
    file.unlink()
    assert geopo.sweep(config, tmp_path / "w").best and len(training.started) == 1


def test_a_misspelt_metric_costs_one_run_which_is_kept(tmp_path, training):
    with pytest.raises(GeopoError, match="Did you mean 'eval/digits/pass@1'"):
        geopo.sweep(tiny(f"{TWO} sweep.metric=eval/digit/pass@1"), tmp_path)
    assert len(training.started) == 1
    geopo.sweep(tiny(TWO), tmp_path)
    assert len(training.started) == 4


def test_summaries_alone_skip_their_runs_and_make_the_same_table(tmp_path, training):
    first = geopo.sweep(tiny(TWO), tmp_path / "here")
    shutil.copytree(tmp_path / "here/summaries", tmp_path / "there/summaries")
    assert (tmp_path / "there/summaries/grpo,seed=0.json").stat().st_size < 6000
    page = geopo.report(tmp_path / "there", tmp_path / "r.html").read_text()
    assert "4 runs, 2 settings" in page and first.columns()["Mean"][0] in page
    training.started.clear()
    assert str(geopo.sweep(tiny(f"{TWO} mesh.tensor=2"), tmp_path / "there")) == str(first)
    geopo.sweep(tiny(f"{TWO},2"), tmp_path / "there")
    assert training.started == ["grpo,seed=2", "gopo,seed=2"]


@pytest.mark.parametrize("lost", ["summaries", "grpo,seed=0"])
@pytest.mark.parametrize(
    "change", ["optimizer.b1=0.5", "eval.problems=7", "data.eval=steps", "steps=3"]
)
def test_another_experiment_is_refused_before_any_run(tmp_path, training, lost, change):
    geopo.sweep(tiny("steps=4"), tmp_path)
    shutil.rmtree(tmp_path / lost)
    with pytest.raises(GeopoError, match=f"differs in {change.partition('=')[0]} "):
        geopo.sweep(tiny(f"steps=4 sweep.seeds=1,0 {change}"), tmp_path)
    assert training.started == ["grpo,seed=0"]


def test_more_steps_go_on_and_the_shorter_run_no_longer_counts(tmp_path, training):
    geopo.sweep(tiny("steps=4 sweep.seeds=0,1"), tmp_path)
    training.failing = {"grpo,seed=1"}
    (row,) = geopo.sweep(tiny("steps=6 sweep.seeds=0,1"), tmp_path).rows
    assert [run.last_step for run in row.runs] == [6]


def test_a_falling_rate_cannot_be_lengthened(tmp_path):
    geopo.sweep(tiny("steps=4 optimizer.schedule=cosine"), tmp_path)
    with pytest.raises(GeopoError, match="horizon"):
        geopo.sweep(tiny("steps=6 optimizer.schedule=cosine"), tmp_path)


def test_a_failed_run_is_named_and_tried_again(tmp_path, training, capsys):
    command = ["sweep", "--config=tiny", f"--workdir={tmp_path}", *flags(TWO)]
    training.failing = {"gopo,seed=0"}
    with pytest.raises(SystemExit, match="1"):
        main(command)
    table = capsys.readouterr().out
    assert "Failed: gopo,seed=0: It broke" in table and "1 of 2" in table
    assert "It broke &lt;b&gt;badly" in geopo.report(tmp_path, tmp_path / "r.html").read_text()
    main([*command, "--shard=1/2"])  # it is not this shard's
    training.failing, training.started = set(), []
    main(command)
    assert training.started == ["gopo,seed=0"]
    assert "Failed" not in (tmp_path / "results.txt").read_text()


@pytest.mark.parametrize("first", [0, 1])
def test_shards_at_once_do_each_run_once_and_leave_the_whole_table(tmp_path, training, first):
    def shard(index):
        return geopo.sweep(tiny(TWO), tmp_path / "shared", shard=f"{first + index}/3")

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(shard, range(3)))
    assert len(training.started) == len(set(training.started)) == 4
    whole = geopo.sweep(tiny(TWO), tmp_path / "whole")
    assert (tmp_path / "shared/results.txt").read_text() == f"{whole}\n"


@pytest.mark.parametrize("shard", ["3/2", "1/0", "1", "-1/2", "a/b"])
def test_a_bad_shard(tmp_path, shard):
    with pytest.raises(GeopoError, match="A shard is I/N"):
        geopo.sweep(tiny(""), tmp_path, shard=shard)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", "{}", "single run"),
        ("results.txt", "mine", "write over"),
        ("report.html", "mine", "write over"),
        ("summaries/grpo,seed=0.json", "<<<<<<< HEAD", "damaged"),
        ("summaries/grpo,seed=0.json", '{"format_version": 2}', "newer geopo"),
    ],
)
def test_files_that_are_not_the_sweeps_are_left_alone(tmp_path, training, name, content, message):
    (tmp_path / "summaries").mkdir()
    (tmp_path / name).write_text(content)
    with pytest.raises(GeopoError, match=message):
        geopo.sweep(tiny(""), tmp_path)
    assert (tmp_path / name).read_text() == content and not training.started
