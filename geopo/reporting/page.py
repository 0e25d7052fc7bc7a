"""Writes the page that compares runs."""

import os
from collections.abc import Sequence
from importlib import resources

from etils import epath

from geopo.errors import GeopoError
from geopo.reporting import charts, examples
from geopo.reporting.comparison import config_cells, final_figures, group_seeds
from geopo.reporting.graph_picture import GOLDEN_ANGLE, TEMPLATES
from geopo.reporting.runs import Run, load_runs
from geopo.reporting.sweep_table import Results, read_results
from geopo.storage import Location
from geopo.workdir import Workdir

OPENING = b"<!doctype html><!-- geopo report -->\n"
# The first seven are Okabe and Ito's, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def report(runs: Location | Sequence[Location], output: Location = "report.html") -> epath.Path:
    """Compares runs, or folders of runs, in one HTML file. Replaces only an earlier report."""
    path = Workdir(output).path
    if not may_replace(path):
        raise GeopoError(f"{output} exists and is not a geopo report. Choose another output.")
    folders = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    page = _render(load_runs(folders), _sweeps(folders))
    Workdir(path.parent).write(path.name, OPENING + page.encode(errors="replace"))
    return path


def may_replace(path: epath.Path) -> bool:
    return not path.exists() or _is_report(path)


def _sweeps(folders: Sequence[Location]) -> dict[Workdir, Results]:
    distinct = {str(folder.path): folder for folder in map(Workdir, folders)}.values()
    return {folder: results for folder in distinct if (results := read_results(folder)).rows}


def _is_report(path: epath.Path) -> bool:
    if path.is_dir() or path.stat().length < len(OPENING):
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(OPENING)) == OPENING
    except OSError:
        return False


def _render(runs: Sequence[Run], sweeps: dict[Workdir, Results]) -> str:
    labels = {
        str(folder.path / name): row.label
        for folder, results in sweeps.items()
        for row in results.rows
        for name in row.names
    }
    places = {folder: place for place, folder in enumerate(labels)}
    runs = sorted(runs, key=lambda run: places.get(str(run.folder.path), len(places)))
    settings = group_seeds(runs, labels)
    cells = config_cells(settings)
    scores = charts.evaluation_scores(charts.metric_names(settings))
    colours = [
        *COLOURS,
        *(f"hsl({i * GOLDEN_ANGLE % 360}, 55%, 42%)" for i in range(len(settings))),
    ]
    return TEMPLATES.get_template("page.html").render(
        runs=runs,
        sweeps=sweeps,
        settings=settings,
        colours=colours,
        figures=final_figures(settings, scores),
        differing={key: row for key, row in cells.items() if len(set(row)) > 1},
        shared={key: row[0] for key, row in cells.items() if len(set(row)) == 1},
        sections=charts.chart_sections(settings),
        folded=charts.FOLDED,
        samples=examples.samples(settings),
        graphs=examples.graphs(settings),
        # Read directly, since `plotly.offline` would import IPython.
        plotly=(resources.files("plotly") / "package_data/plotly.min.js").read_text("utf-8"),
    )
