import base64
import copy
import importlib.util
import io
import re
import runpy
import subprocess
from importlib.machinery import ModuleSpec
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output
from PIL import Image

from geopo.notebooks import WIDGET_VIEW

HERE = Path(__file__).parent
COLABS = HERE.parents[1] / "colabs"
NOTEBOOKS = sorted(COLABS.glob("*.ipynb"))
REFRESH = runpy.run_path(str(COLABS / "refresh.py"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def pictures(cell):
    found = [output.get("data", {}).get("image/png") for output in cell.outputs]
    return [Image.open(io.BytesIO(base64.b64decode(png))) for png in found if png]


def plots(cell):
    return len(re.findall(r"^(explore|show|with live_curves)\(", cell.source, re.MULTILINE))


def printed(cell):
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout")


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_and_its_controls_compile_nothing(path, monkeypatch):
    monkeypatch.setenv("GEOPO_NOTEBOOK_CONFIG", "tiny")
    monkeypatch.setenv("PYTHONPATH", str(HERE))
    cells = code_cells(path)
    for cell in cells:  # A second seed's training would check nothing more.
        cell.source = cell.source.replace("SEEDS = [0, 1]", "SEEDS = [0]")
    # A notebook that trains is run twice in one folder, as a reader may.
    again = copy.deepcopy(cells) if any("geopo.train(" in cell.source for cell in cells) else []
    watch = new_code_cell("import move_controls\nmove_controls.watch()")
    move = new_code_cell("print(len(move_controls.move_all()))")
    notebook = new_notebook()
    notebook.cells = [watch, *cells, *again, move]
    REFRESH["execute"](notebook)

    for cell in cells:
        assert len(pictures(cell)) == plots(cell)
        assert not any("Warning" in output.get("text", "") for output in cell.outputs)
    for first, second in zip(cells, again, strict=False):
        assert printed(second) == printed(first).replace("Writing", "Overwriting")
        assert pictures(second) == pictures(first)
    assert (int(printed(move)) > 0) == any("explore(" in cell.source for cell in cells)


@each_notebook
def test_a_notebook_reads_without_a_kernel(path):
    notebook, cells = nbformat.read(path, 4), code_cells(path)
    nbformat.validate(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert [len(pictures(cell)) for cell in cells] == list(map(plots, cells))
    assert any(map(plots, cells))
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error" and output.get("name") != "stderr"
        assert WIDGET_VIEW not in output.get("data", {})
    assert not re.search(r"(?<![\w/])/\w+/\w", "".join(map(printed, cells)))
    assert "widgets" not in notebook.metadata
    assert path.stat().st_size < 400_000


def test_tidying_keeps_a_widgets_picture_and_drops_the_noise():
    file = io.BytesIO()
    Image.new("RGBA", (3, 2), "red").save(file, "png")
    png, view = base64.b64encode(file.getvalue()).decode(), {"model_id": "a"}
    outputs = [
        new_output("stream", name="stderr", text="a note"),
        new_output("display_data", {WIDGET_VIEW: view, "text/plain": "a bar"}),
        new_output("display_data", {WIDGET_VIEW: view, "image/png": png}),
        new_output("stream", name="stdout", text="a result"),
    ]
    notebook = new_notebook(cells=[new_code_cell(outputs=outputs)])
    REFRESH["tidy"](notebook)
    cell = notebook.cells[0]
    assert [list(output.get("data", ())) for output in cell.outputs] == [["image/png"], []]
    assert pictures(cell)[0].convert("RGB").getcolors() == [(6, (255, 0, 0))]
    assert printed(cell) == "a result"


def test_all_five_notebooks_begin_with_the_same_cell():
    assert len(NOTEBOOKS) == 5
    assert len({code_cells(path)[0].source for path in NOTEBOOKS}) == 1


@pytest.fixture
def install(monkeypatch):
    """Runs the first cell with a stand-in for pip, and returns what it asked pip for."""

    def run_cell(folder, repository="", found=None, failure=""):
        asked = []

        def pip(command, **_):
            asked.append(command[-1])
            return subprocess.CompletedProcess(command, bool(failure), "", failure)

        source = code_cells(NOTEBOOKS[0])[0].source
        source = re.sub(r'REPOSITORY = ".*?"', f"REPOSITORY = {repository!r}", source, count=1)
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(subprocess, "run", pip)
            patch.setattr(importlib.util, "find_spec", lambda name: found)
            exec(source, {})
        return asked

    return run_cell


def test_the_first_cell_leaves_an_installed_geopo_alone(install):
    assert install(COLABS, found=importlib.util.find_spec("geopo")) == []


def test_the_first_cell_prefers_the_clone(install):
    expected = [f"geopo[colabs] @ {COLABS.parent.resolve().as_uri()}"]
    assert install(COLABS) == install(COLABS, "file:///elsewhere") == expected


def test_the_first_cell_takes_the_repository_outside_a_clone(install, tmp_path):
    mere_folder = ModuleSpec("geopo", None, is_package=True)
    asked = install(tmp_path, "file:///geopo.git", found=mere_folder)
    assert asked == ["geopo[colabs] @ git+file:///geopo.git"]


def test_the_first_cell_says_what_is_wrong(install, tmp_path):
    with pytest.raises(RuntimeError, match="Set REPOSITORY"):
        install(tmp_path)
    with pytest.raises(RuntimeError, match="no such repository"):
        install(tmp_path, "file:///missing", failure="no such repository")
