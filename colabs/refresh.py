"""Runs notebooks, and saves the outputs that a reader without a kernel sees.

python colabs/refresh.py [NOTEBOOK ...]
"""

import argparse
import base64
import io
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

from geopo.notebooks import WIDGET_VIEW


def execute(notebook: nbformat.NotebookNode) -> None:
    """In an empty folder, so that no earlier run is resumed and none is left behind."""
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute(cwd=folder)


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Drops what belongs to one kernel or machine: widgets, and notes and bars on stderr."""
    notebook.metadata.pop("widgets", None)
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if _is_for_readers(output)]
            for data in (output.data for output in cell.outputs if "data" in output):
                data.pop(WIDGET_VIEW, None)
                if "image/png" in data:
                    data["image/png"] = _with_palette(data["image/png"])


def _is_for_readers(output: nbformat.NotebookNode) -> bool:
    data = output.get("data", {})
    is_bare_widget = WIDGET_VIEW in data and "image/png" not in data  # such as a download's bar
    return not is_bare_widget and output.get("name") != "stderr"


def _with_palette(png: str) -> str:
    """A plot in 256 colours looks the same, at a third of the size."""
    file = io.BytesIO()
    picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(file, "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    everything = sorted(Path(__file__).parent.glob("*.ipynb"))
    parser.add_argument("notebooks", nargs="*", type=Path, default=everything)
    for path in parser.parse_args().notebooks:
        notebook = nbformat.read(path, as_version=4)
        execute(notebook)
        tidy(notebook)
        nbformat.write(notebook, path)
        print(f"{path.name}: {path.stat().st_size // 1000} kB")
