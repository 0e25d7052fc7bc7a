from types import SimpleNamespace

import pytest

import geopo
from geopo import notebooks
from geopo.workdir import Workdir


@pytest.fixture
def drawn(monkeypatch):
    """The points of each line, for each time that the curves are drawn."""
    drawings = []

    def record(figure):
        drawings.append([line.get_xydata().tolist() for axes in figure.axes for line in axes.lines])
        return b"\x89PNG\r\n\x1a\n"

    output = SimpleNamespace(update=lambda picture: None)
    monkeypatch.setattr(notebooks, "display", lambda *_, **__: output)
    monkeypatch.setattr(notebooks, "_png", record)
    return drawings


def test_curves_skip_what_was_not_measured_and_are_drawn_after_a_stop(tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(notebooks, "SECONDS_BETWEEN_DRAWINGS", float("inf"))
    rows = [{"step": 0}, {"step": 1, "reward": None}, {"step": 2, "reward": 0.0}]
    curves = notebooks.live_curves({"a": [tmp_path / "run"]}, {"reward": "reward"})
    with pytest.raises(KeyboardInterrupt), curves as redraw:
        Workdir(tmp_path / "run").write_rows("metrics.jsonl", rows)
        redraw(rows[-1])
        raise KeyboardInterrupt
    assert drawn == [[[]], [[[2, 0]]]]


@pytest.mark.slow
def test_training_hands_over_each_new_row_once_it_is_logged(tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(notebooks, "SECONDS_BETWEEN_DRAWINGS", 0)
    with notebooks.live_curves({"a": [tmp_path]}, {"reward": "reward"}) as redraw:
        rows = geopo.train(geopo.load_config("tiny", {"steps": 2}), tmp_path, on_metrics=redraw)
    points = [[row["step"], row["reward"]] for row in rows[1:]]
    assert [lines[0] for lines in drawn] == [[], [], points[:1], points, points]

    new = []
    rows = geopo.train(geopo.load_config("tiny", {"steps": 3}), tmp_path, on_metrics=new.append)
    assert [(row["step"], row["reward"]) for row in new] == [(3, rows[-1]["reward"])]
