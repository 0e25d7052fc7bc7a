"""Sliders and live curves for notebooks, which also leave a picture for readers with no kernel."""

import base64
import io
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from geopo.errors import GeopoError
from geopo.workdir import Workdir

try:
    import ipywidgets
    from IPython.display import Image, display
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError:
    raise GeopoError("Notebooks need the extra: pip install '.[colabs]' in the clone.") from None

SECONDS_BETWEEN_DRAWINGS = 2.0
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"

Runs = Mapping[str, Sequence[str | os.PathLike[str]]]


def panels(*labels: tuple[str, str], height: float = 3.4) -> tuple[Figure, list[Any]]:
    """A row of plots, one for each pair of an x label and a y label."""
    # Not made by pyplot, which would show the figure a second time and keep it for ever.
    figure = Figure((10.5, height), dpi=100, layout="constrained")
    for axes, (x, y) in zip(figure.subplots(1, len(labels), squeeze=False)[0], labels, strict=True):
        axes.set(xlabel=x, ylabel=y)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def add_legend(figure: Figure, columns: int = 5) -> None:
    """One legend for all the plots, below them, with each label once."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    if entries:
        place: Any = "outside lower center"
        figure.legend(entries.values(), entries.keys(), loc=place, ncols=columns, frameon=False)


def show(figure: Figure) -> None:
    display(Image(_png(figure)))


def slider(label: str, value: float, low: float, high: float, step: float = 1) -> Any:
    """Of whole numbers if `step` is an int."""
    kind = ipywidgets.IntSlider if isinstance(step, int) else ipywidgets.FloatSlider
    return kind(value=value, min=low, max=high, step=step, **_slider_options(label))


def log_slider(label: str, value: float, low_exponent: float, high_exponent: float) -> Any:
    return ipywidgets.FloatLogSlider(
        value=value, min=low_exponent, max=high_exponent, step=0.05, **_slider_options(label)
    )


def explore(draw: Callable[..., Figure], **controls: Any) -> None:
    """Shows the controls over `draw`'s figure for their values, and redraws it when one moves."""
    picture, errors = ipywidgets.Image(layout={"max_width": "100%"}), ipywidgets.Output()

    def redraw(_: object = None) -> None:
        picture.value = _png(draw(**{name: control.value for name, control in controls.items()}))

    redraw()
    for control in controls.values():
        control.observe(errors.capture(clear_output=True)(redraw), "value")
    row = ipywidgets.Box(list(controls.values()), layout={"flex_flow": "row wrap"})
    panel = ipywidgets.VBox([row, picture, errors], layout={"align_items": "flex-start"})
    # One output in two forms. A live page shows the first, and any other the second.
    view = {"model_id": panel.model_id, "version_major": 2, "version_minor": 0}
    display({WIDGET_VIEW: view, "image/png": base64.b64encode(picture.value).decode()}, raw=True)


@contextmanager
def live_curves(runs: Runs, metrics: Mapping[str, str]) -> Iterator[Callable[[object], None]]:
    """Plots run folders, in a colour for each name in `runs`. `metrics` maps keys to y labels.

    Yields the `on_metrics` for `geopo.train`, which keeps the plot up to date.
    """

    def picture() -> Image:
        return Image(_png(_curves(runs, metrics)))

    output, drawn_at = display(picture(), display_id=True), time.monotonic()

    def redraw(_: object) -> None:
        nonlocal drawn_at
        if time.monotonic() - drawn_at >= SECONDS_BETWEEN_DRAWINGS:
            output.update(picture())
            drawn_at = time.monotonic()

    try:
        yield redraw
    finally:
        output.update(picture())


def _curves(runs: Runs, metrics: Mapping[str, str]) -> Figure:
    figure, plots = panels(*(("step", label) for label in metrics.values()), height=3.0)
    for colour, (name, folders) in enumerate(runs.items()):
        for folder in folders:
            rows = Workdir(folder).read_metrics()
            for axes, key in zip(plots, metrics, strict=True):
                points = {row["step"]: row[key] for row in rows if row.get(key) is not None}
                style = f"C{colour}.-" if len(points) < 20 else f"C{colour}-"
                axes.plot(list(points), list(points.values()), style, label=name, linewidth=1.2)
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    add_legend(figure)
    return figure


def _slider_options(label: str) -> dict[str, Any]:
    # Drawing at every position of a drag would leave the plot far behind the hand.
    looks = {"style": {"description_width": "initial"}, "layout": {"margin": "2px 24px 2px 2px"}}
    return {"description": label, "continuous_update": False, **looks}


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()
