import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from geopo.errors import GeopoError
from geopo.rewards import Rewards
from geopo.settings import JudgeSettings, RewardSettings

NAN = np.nan
PROBLEMS = [{"prompt": "1+1?", "answer": "2"}, {"prompt": "2+2?", "answer": "4", "level": 3}]


@pytest.fixture
def user(tmp_path):
    def write(source):
        (tmp_path / "mine.py").write_text(source)
        return f"{tmp_path}/mine.py:f"

    return write


def rewards(*names, judge=None, models=None, **settings):
    return Rewards(RewardSettings(name=names, **settings), judge, models)


class Models:
    def __init__(self, reply="Score: 7"):
        self.calls, self.loaded, self.reply = [], [], reply

    def reward_model(self, name):
        return self._load(name, lambda turns: {"2": 1.5}.get(turns[-1]["content"]))

    def chat(self, name, max_tokens):
        return self._load(name, lambda turns: self.reply)

    def _load(self, name, answer):
        def call(conversations):
            self.calls.append((name, len(conversations), threading.current_thread()))
            return [answer(turns) for turns in conversations]

        self.loaded.append(name)
        return call


def test_weighted_sum_with_a_watched_reward(user):
    name = user("def f(completions, level): return [None, level[1]]")
    scorer = rewards("math", name, weights=(2.0, 0.5), watch=("math_strict",))
    assert scorer.required_columns == ("answer", "level")
    scores = scorer.score(PROBLEMS, ["2", "#### 4"])
    assert_array_equal(scores.total, [2, 3.5])
    np.testing.assert_equal(scores.parts, {"math": [1, 1], "f": [NAN, 3], "math_strict": [0, 1]})


def test_annotations_are_not_evaluated(user):
    name = user("def f(completions: NotImported, level: NotImported): return [0, level[1]]")
    assert_array_equal(rewards(name).score(PROBLEMS, ["2", "4"]).total, [0, 3])


def test_a_function_may_hand_its_work_to_other_processes(user):
    name = user("""
from concurrent.futures import ProcessPoolExecutor

def size(text): return len(text)

def f(completions):
    with ProcessPoolExecutor(1) as pool:
        return list(pool.map(size, completions))
""")
    first, _loaded_again = rewards(name), rewards(name)
    assert_array_equal(first.score(PROBLEMS, ["2", "44"]).total, [1, 2])


def test_exact():
    problems = [{"prompt": "", "answer": ["New York", "NYC"]}] * 2
    assert_array_equal(rewards("exact").score(problems, [" new  york.", "in NYC"]).total, [1, 0])


@pytest.mark.parametrize(("rule", "total"), [("grade", 1), ("zero", 0), ("missing", NAN)])
def test_truncation(rule, total):
    scores = rewards("math", truncated=rule).score(PROBLEMS, ["2", "4"], truncated=[False, True])
    assert_array_equal(scores.total, [1, total])


def test_a_function_gets_what_trl_passes(user):
    name = user(
        "def f(log_extra, log_metric, trainer_state, **given):\n"
        "    log_extra('given', [given]); log_metric('m', 1); log_metric('m', 2)\n"
        "    return [trainer_state.global_step / trainer_state.max_steps] * 2\n"
    )
    chat = [{"role": "user", "content": "hi"}]
    problems = [{"prompt": "a"}, {"prompt": chat, "level": 3}]
    ids = [np.array([1]), [2, 3]]
    scores = rewards(name).score(problems, ["x", "y"], token_ids=ids, step=1, steps=4)
    assert scores.extras["given"][0] == {
        "prompts": ["a", chat],
        "completions": ["x", [{"role": "assistant", "content": "y"}]],
        "completion_ids": [[1], [2, 3]],
        "level": [None, 3],
    }
    assert (scores.metrics, scores.total.tolist()) == ({"m": 1.5}, [0.25, 0.25])


def test_trls_own_rewards_work_unchanged(user):
    name = user("from trl.rewards import think_format_reward as f")
    problems = [{"prompt": [{"role": "user", "content": "?"}]}] * 2
    assert_array_equal(rewards(name).score(problems, ["<think>a</think>b", "b"]).total, [1, 0])


def test_async_functions_keep_one_loop(user):
    name = user(
        "import asyncio\nloops = set()\n"
        "async def f(completions):\n"
        "    loops.add(asyncio.get_running_loop())\n"
        "    return [len(loops)] * len(completions)\n"
    )
    scorer = rewards(name)
    assert [scorer.score(PROBLEMS, ["", ""]).total[0] for _ in range(2)] == [1, 1]
    scorer.close()


def test_submit_returns_before_grading_ends(user):
    class Gate(threading.Event):
        def __deepcopy__(self, _):
            return self

    gate = Gate()
    scorer = rewards(user("def f(gate): return [gate[0].wait(5)]"))
    future = scorer.submit([{"prompt": "", "gate": gate}], [""])
    assert not future.done()
    gate.set()
    assert future.result().total == [1]


def test_a_function_that_sets_an_alarm_runs_on_the_calling_thread(user):
    source = (
        "import signal\ndef f(prompts):\n    signal.signal(14, signal.SIG_DFL)\n    return [1, 0]"
    )
    assert_array_equal(rewards(user(source)).score(PROBLEMS, ["", ""]).total, [1, 0])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [1 / 0]", r"raised ZeroDivisionError.*mine.py, line 2"),
        ("return [1]", r"line 1\) returned 1 rewards for 2"),
        ("return 1.0", "float, not a list"),
        ("return [1, '2']", "'2' at index 1"),
        ("return [1, [2]]", "at index 1"),
        ("return [float('-inf'), 0]", "-inf at index 0"),
    ],
)
def test_a_broken_function_is_named(user, body, message):
    with pytest.raises(GeopoError, match=f"mine.py:f .*{message}"):
        rewards(user(f"def f(completions):\n    {body}")).score(PROBLEMS, ["", ""])


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["maths"], {}, "Did you mean 'math'"),
        ([], {}, "empty"),
        (["math"], {"watch": ("math",)}, "twice"),
        (["math"], {"weights": (1.0, 2.0)}, "2 values for 1"),
        (["math"], {"weights": (NAN,)}, "finite"),
        (["judge"], {}, "judge.model"),
        (["model:a/b"], {}, "runs a model"),
    ],
)
def test_bad_settings(names, settings, message):
    with pytest.raises(GeopoError, match=message):
        rewards(*names, **settings)


def test_local_models_load_late_and_run_once_on_the_calling_thread():
    models = Models(reply="nonsense")
    scorer = rewards("model:a/rm", "judge", judge=JudgeSettings(model="j"), models=models)
    assert models.loaded == []
    futures = [scorer.submit(PROBLEMS, ["2", "4"]), scorer.submit([], [])]
    me = threading.current_thread()
    assert models.calls == [("a/rm", 2, me), ("j", 2, me), ("a/rm", 0, me), ("j", 0, me)]
    assert [len(future.result().total) for future in futures] == [2, 0]
    assert models.loaded == ["a/rm", "j"]
    assert "'nonsense' holds no score" in scorer.why_missing()


def test_a_models_failure_makes_the_sum_missing():
    scores = rewards("math", "model:rm", models=Models()).score(PROBLEMS, ["2", "4"])
    assert_array_equal(scores.total, [2.5, NAN])


def test_win_rate_by_reward():
    problems = [PROBLEMS[0]] * 3 + [{"prompt": "", "answer": ""}]
    wins = rewards("math").compare(problems, ["2", "2", "3", "2"], ["3", "2", "2", "2"])
    assert_array_equal(wins, [1, 0.5, 0, NAN])
