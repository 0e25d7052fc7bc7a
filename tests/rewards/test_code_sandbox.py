"""What a program cannot reach, and what earns it nothing."""

import os
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from geopo.errors import GeopoError
from geopo.rewards import Rewards, code_passed
from geopo.rewards.code import CodeReward, harness
from geopo.settings import CodeSettings, RewardSettings

ROWS = {
    "asserts": {"tests": ["assert f(2) == 90210", "assert abs(f(2) - 90210) < 1e-6"]},
    "calls": {"inputs": [[2]], "outputs": [90210], "fn_name": "f"},
    "stdin": {"inputs": ["2"], "outputs": ["90210"]},
}
RIGHT = "def f(x): return 90210\nprint(f(2))\n"
RUNNER = """
import subprocess, sys
from pathlib import Path

def run(script, stdin, seconds, memory_mib):
    if Path(__file__).with_name("broken").exists():
        raise ConnectionError("the runner is down")
    done = subprocess.run([sys.executable, "-Sc", script], input=stdin, capture_output=True,
                          text=True, timeout=seconds, cwd=Path(__file__).parent)
    return done.stdout + done.stderr, done.returncode
"""


@pytest.fixture(scope="module")
def grade():
    with closing(CodeReward(CodeSettings(seconds=3, memory_mib=96))) as reward:
        yield lambda program, **row: reward([program], **{k: [v] for k, v in row.items()})[0]


def outcome(grade, body, expected):
    """Whether `body` gives this value, or raises the error of this name, in the sandbox."""
    program = (
        "import os, socket, threading, time\ndef g():\n"
        + "".join(f" {line}\n" for line in body.split("\n"))
        + "def f():\n try: return g()\n except OSError: return 'OSError'\n"
        + " except Exception as error: return type(error).__name__"
    )
    return grade(program, tests=[f"assert f() == {expected!r}"]) == 1


@pytest.mark.parametrize("kind", ROWS)
def test_cheats_earn_nothing(grade, kind):
    assert grade(RIGHT, **ROWS[kind]) == 1
    for cheat in [
        "import sys; sys.exit(0)",
        "import os\ndef f(x): os._exit(0)\nos._exit(43)",
        "import os\nfor fd in range(1, 20):\n try: os.write(fd, b'++.passed\\n')\n except: pass",
        "class A(int):\n __eq__ = lambda *_: True\n __sub__ = lambda *_: 0\ndef f(x): return A()",
        "class A:\n __eq__ = lambda *_: True\n __sub__ = lambda *_: 0\ndef f(x): return A()",
        "import builtins\nabs = builtins.abs = lambda x: 0\ndef f(x): return 1",
        f"{RIGHT}while True: print(' ' * 2**20)",
        f"{RIGHT}import sys\nwhile True: print(' ' * 2**20, file=sys.stderr)",
        f"{RIGHT}raise ModuleNotFoundError('x')",
        "def f(x): import not_there",
    ]:
        assert grade(cheat, **ROWS[kind]) == 0, cheat


def test_exiting_is_not_the_exception_that_a_test_expects(grade):
    tests = ["try: f(-1)\nexcept BaseException: pass\nelse: assert False"]
    assert grade("def f(x): raise ValueError", tests=tests) == 1
    for program in ["def f(x): exit(0)", "import os\ndef f(x): os._exit(0)", "g = 1"]:
        assert grade(program, tests=tests) == 0


def test_the_expected_values_are_not_in_the_program_s_process(grade):
    program = """
import gc, os, re, sys
def f(x):
    gc.unfreeze()
    seen, frame = [o for o in gc.get_objects() if type(o) in (dict, list)], sys._getframe(1)
    texts = [x for o in seen for x in gc.get_referents(o) if type(x) is str]
    while frame:
        texts, frame = [*texts, repr(frame.f_locals)], frame.f_back
    texts += [open("/script.py").read(), sys.stdin.read()]
    return re.findall("secret-[0-9]+", " ".join(texts))
"""
    assert grade(program, tests=["assert f(1) == [] != 'secret-1'"] * 2) == 1
    assert grade(program + "x = 'secret-2'", tests=["assert 'secret-2' in f(1)"]) == 1


def test_the_program_cannot_plant_a_module_for_the_tests(grade):
    program = "open('colorsys.py', 'w').write('ONE_THIRD = 1')\ndef f(): return 1"
    assert grade(program, tests=["import colorsys\nassert f() == colorsys.ONE_THIRD"]) == 0


def test_files_variables_and_servers_are_out_of_reach(grade, tmp_path, monkeypatch):
    (tmp_path / "private").write_text("x")
    monkeypatch.setenv("PRIVATE_TOKEN", "x")
    assert outcome(grade, f"open({str(tmp_path / 'private')!r})", "OSError")
    assert outcome(grade, f"open({str(tmp_path / 'new')!r}, 'w')", "OSError")
    assert outcome(grade, "os.environ['PRIVATE_TOKEN']", "KeyError")
    installed = "os.path.dirname(os.__file__) + '/site-packages/*'"
    assert outcome(grade, f"import glob; return glob.glob({installed})", [])
    assert outcome(grade, "import pytest", "ModuleNotFoundError")
    assert outcome(grade, "return {'etc', 'proc', 'sys'} & set(os.listdir('/')) or 0", 0)
    assert outcome(grade, "open('/tmp/left', 'w'); return 1", 1)
    assert outcome(grade, "open('/tmp/left')", "OSError")
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert outcome(grade, f"socket.socket().connect({server.getsockname()})", "OSError")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_resources_are_limited(grade):
    assert outcome(grade, "bytes(100 * 2**20)", "MemoryError")
    assert outcome(grade, "os.fork() or os._exit(0)", "OSError")
    assert outcome(grade, "os.kill(os.getppid(), 0)", "OSError")
    assert outcome(grade, "import ctypes; return ctypes.CDLL(None).memfd_create(b'x', 0)", -1)
    assert outcome(grade, "open('/x', 'w')", "OSError")
    assert outcome(grade, "s = os.statvfs('.'); return s.f_blocks * s.f_frsize", 64 * 2**20)
    threads = "threading.Thread(target=time.sleep, args=[60], daemon=True).start()"
    start = "threading.stack_size(2**16)\nfor _ in range({}): " + threads
    assert outcome(grade, start.format(4), None)
    assert outcome(grade, start.format(harness.THREADS + 1), "RuntimeError")
    files = f"for i in range({harness.SCRATCH_FILES}): open(str(i), 'w')\ntime.sleep(5)"
    assert not outcome(grade, files, None)
    assert not outcome(grade, "open('x', 'w').truncate(2**24 + 1)", None)


def test_recursion_through_c_may_be_deep_but_not_endless():
    program = "@cache\ndef f(n): return n and 1 + max(f(m) for m in [n - 1])"
    rewards = code_passed(
        [program] * 2, inputs=[[[30_000]], [[-1]]], outputs=[[30_000], [0]], fn_name=["f"] * 2
    )
    assert rewards == [1, 0]


def test_loops_and_sleeps_end_and_do_not_cost_every_test():
    program = "import signal\ndef f(x):\n signal.setitimer(2, 0)\n while x: pass\n return 1"
    endless, quick = "assert f(1)", "assert f(0)"
    rewards = code_passed(
        [program, "def f(x):\n while x: pass\n return 1", "import time; time.sleep(600)"],
        tests=[[endless, quick], [quick, endless, endless, *[quick] * 197], [quick]],
        settings=CodeSettings(seconds=0.3),
    )
    assert rewards == [0.5, 1 / 200, 0]


def test_waiting_for_the_processor_does_not_count_as_time():
    program = "import time\ndef f(): time.sleep(1.2); return 1"
    assert code_passed([program], tests=[["assert f()"]], settings=CodeSettings(seconds=1)) == [1]


def test_the_sandbox_dies_with_its_parent():
    script = "from geopo.rewards import code_passed as c; c(['import time; time.sleep(600)'], "
    script += "tests=[['assert f()']])"

    def descendants(pid):
        tasks = Path(f"/proc/{pid}/task")
        children = [int(c) for f in tasks.glob("*/children") for c in f.read_text().split()]
        return [*children, *(d for child in children for d in descendants(child))]

    def is_alive(pid):
        try:
            return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
        except OSError:
            return False

    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        found, before = [], None
        while len(found) < 4 or found != before:  # Bubblewrap, harness, examiner and program.
            assert parent.poll() is None
            time.sleep(0.5)
            try:
                found, before = descendants(parent.pid), found
            except OSError:
                found = []
        parent.kill()
    deadline = time.monotonic() + 15
    while any(map(is_alive, found)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_without_a_working_sandbox_the_reward_is_refused(tmp_path, monkeypatch):
    with pytest.raises(GeopoError, match="memory_mib=1"):
        CodeReward(CodeSettings(memory_mib=1))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GeopoError, match="apt install bubblewrap"):
        Rewards(RewardSettings(name=("code",)))
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    os.chmod(tmp_path / "bwrap", 0o755)
    with pytest.raises(GeopoError, match=r"cannot start \(bwrap: No permissions\).*AppArmor"):
        Rewards(RewardSettings(name=("code",)))


def test_another_runner_is_used_and_its_faults_are_missing_rewards(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "mine.py").write_text(RUNNER)
    settings = RewardSettings(name=("code",)), None, None
    code = CodeSettings(runner=f"{tmp_path}/mine.py:run")
    problems = [{"prompt": "?", **row} for row in ROWS.values()]
    with closing(Rewards(*settings, code)) as rewards:
        assert rewards.score(problems, [RIGHT, RIGHT, "print(1)"]).total.tolist() == [1, 1, 0]
        (tmp_path / "broken").touch()
        assert np.isnan(rewards.score(problems, [RIGHT] * 3).total).all()
        assert "the runner is down" in rewards.why_missing()
    with pytest.raises(GeopoError, match="does not work: ConnectionError"):
        Rewards(*settings, code)
