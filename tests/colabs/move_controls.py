"""Runs inside a notebook's kernel: finds its widgets, and moves each control to both its ends."""

import time

import ipywidgets
import jax
import numpy as np

_widgets, _compilations = [], []


def watch():
    def listen(event, duration, **_):
        if event.startswith("/jax/core/compile/"):  # tracing and lowering too
            _compilations.append(event)

    ipywidgets.Widget.on_widget_constructed(_widgets.append)
    jax.monitoring.register_event_duration_secs_listener(listen)


def move_all():
    """Returns the seconds that each move took, by the control's label."""
    _compilations.clear()
    jax.jit(lambda x: x + 1)(np.ones(1))
    assert _compilations, "compilations are not being counted"
    _compilations.clear()
    seconds = []
    for panel in (widget for widget in _widgets if isinstance(widget, ipywidgets.VBox)):
        controls, picture, _ = panel.children
        for control in controls.children:
            first, default, pictures = picture.value, control.value, set()
            for value in [*(v for v in _ends(control) if v != default), default]:
                started = time.perf_counter()
                control.value = value
                seconds.append((control.description, time.perf_counter() - started))
                pictures.add(bytes(picture.value))
            assert len(pictures) > 1, f"{control.description} changes nothing"
            assert picture.value == first, f"{control.description} does not come back"
            assert not _compilations, f"{control.description} compiles"
    return seconds


def _ends(control):
    if isinstance(control, ipywidgets.Dropdown):
        return control.options
    if isinstance(control, ipywidgets.Checkbox):
        return False, True
    if isinstance(control, ipywidgets.FloatLogSlider):
        return control.base**control.min, control.base**control.max
    return control.min, control.max
