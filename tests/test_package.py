"""The package as a whole: which way its imports point, and whether its wheel works."""

import ast
import graphlib
import os
import shutil
import subprocess
import sys
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "geopo"


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module == "geopo":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("geopo."):
            yield node.module.split(".")[1]


def test_imports_point_one_way():
    needs = defaultdict(set)
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        needs[part] |= set(imported_parts(file)) - {part}
    needs["settings"].remove("schema")  # one evaluation set's keys are checked as a config is
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("forest") < order.index("rollout") < order.index("training")
    assert needs["objectives"] == {"errors", "user_code"}


@pytest.mark.slow
def test_the_wheel_has_every_file_and_trains_without_torch(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("geopo", "configs"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    files = {
        str(path.relative_to(source)).removeprefix("geopo/")
        for path in source.rglob("*")
        if path.is_file()
    }
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, source], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("geopo-*.whl"))) as wheel:
        assert {f"geopo/{name}" for name in files} <= set(wheel.namelist())
        wheel.extractall(site)

    program = f"""
import sys
sys.modules["torch"] = None
import geopo, geopo.configs.tiny
assert all(m.__file__.startswith({str(site)!r}) for m in (geopo, geopo.configs.tiny))
geopo.train(geopo.load_config("tiny", {{"steps": 1, "eval.problems": 4}}), "run")
geopo.report("run", "report.html")
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    assert "pass@1" in (tmp_path / "report.html").read_text(encoding="utf-8")
