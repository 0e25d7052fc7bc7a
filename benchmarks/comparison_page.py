"""Writes the comparison's tables and plots from the summaries that comparison.py has left so far.

    python benchmarks/comparison_page.py

It rewrites the page below its mark, and puts the plots beside it.
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path

from comparison import CONTROL, FINAL, FOLDER, RATE, ROOT, SEARCH, SENTIMENT, STAGES, winners_of
from comparison_claims import UNFINISHED, evaluated, findings, frontier, late
from matplotlib import pyplot

from geopo.reporting.charts import band
from geopo.reporting.intervals import mean_interval
from geopo.reporting.sweep_table import read_results
from geopo.workdir import Workdir

MARK = "<!-- benchmarks/comparison_page.py writes everything below this line. -->\n"
NAMES = {
    **{name: name.upper() for name in ("grpo", "dapo", "gspo", "gopo", "ripo", "dar")},
    "holder": "HölderPO",
    "tree": "Tree",
    "graphpo": "GraphPO",
    "grpo_kl": "GRPO with KL",
    "online_dpo": "Online DPO",
}
CURVES = {
    "reward": "Training reward (DAPO's is penalised)",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "completions/mean_length": "Response length",
    "kl": "KL from the start, a token",
}
TASK_COLUMNS = {
    "Rate": (lambda run: run.config[RATE], "g"),
    "Steps": (lambda run: run.last_step, ".0f"),
    "Late entropy": (lambda run: late("entropy", run), ".3f"),
    "Test length": (lambda run: evaluated("mean_length", run), ".1f"),
}
RULE = """\
Each interval is 95% over seeds, by Student's t (Welch's for a difference), with no correction for
the number of claims. A ratio is of geometric means. A claim *shows* if its interval lies wholly on
the claimed side of no difference. Otherwise it *does not show* if the interval falls short of the
margin, so that the effect is reversed, absent or smaller than claimed. It *cannot be told* if the
interval holds both no difference and the margin.

The margin is the paper's own effect, except for RIPO and DAR, where it is ours. RIPO's
entropy must stay above half of its first step's while GRPO's mean falls below. DAR's needs a
shared range of at least 0.5 nats a response. "Late" is the last third of a run's steps. These
rules were fixed before any run, in `benchmarks/comparison_claims.py`."""
ONE_RATE = """\
GRPO here is `control`, which is run again at the rate that most methods chose. The other rows are
those methods' runs from above, so a claim that does not involve GRPO is unchanged."""
TWO_REWARDS = """\
Before and Mean are of greedy responses to held-out prompts. The late columns and the plot are of
responses sampled in training. A step's KL is noisy, so the plot and DAR's claims pool neighbouring
steps until it only rises."""


def table(columns):
    lines = [columns, ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def stage_table(results, own_columns, without=()):
    """The sweep's own table, under the papers' names, with further means over seeds."""
    columns = {title: cells for title, cells in results.columns().items() if title not in without}
    columns["Method"] = [NAMES[row.method] for row in results.rows]
    if "Verdict" in columns:
        first = results.rows[0].method
        columns["Verdict"] = [cell.replace(first, NAMES[first]) for cell in columns["Verdict"]]
    for title, (measure, form) in own_columns.items():
        columns[title] = [
            format(statistics.fmean(map(measure, row.runs)), form) if row.runs else ""
            for row in results.rows
        ]
    return f"`{results.title().replace(results.metric, results.metric + '`')}.\n\n{table(columns)}"


def search_table(search):
    winners = winners_of(search)
    methods = list(dict.fromkeys(row.method for row in search.rows))
    columns = {"Method": [NAMES[method] for method in methods]}
    for row in sorted(search.rows, key=lambda row: row.values[RATE]):
        cells = columns.setdefault(f"{row.values[RATE]:g}", [""] * len(methods))
        for run in row.runs:
            value = f"{100 * run.final(search.metric):.1f}"
            is_best = winners.get(row.method) is run
            cells[methods.index(row.method)] = f"**{value}**" if is_best else value
    return f"Validation accuracy in %, on one seed. The chosen rate is bold.\n\n{table(columns)}"


def claims_table(found):
    titles = "Claim", "Statistic", "Margin", "Measured", "Verdict"
    return table(dict(zip(titles, zip(*found, strict=True), strict=True)))


def at_one_rate(final, control):
    """The control's row, then those of the other methods that chose its rate."""
    rate = control.rows[0].runs[0].config[RATE]
    others = (row for row in final.rows if row.runs and row.method != "grpo")
    peers = [row for row in others if row.runs[0].config[RATE] == rate]
    return replace(control, rows=control.rows + peers)


def plot_final(final, path):
    figure, panels = pyplot.subplots(2, 3, figsize=(12, 6.4), layout="constrained")
    scores, *curves = panels.flat
    rows = [(index, row) for index, row in enumerate(final.rows) if row.runs]
    for place, (index, row) in enumerate(rows):
        colour, values = f"C{index}", [100 * score for score in final.scores(row)]
        mean, low, high = mean_interval(values)
        if len(values) > 1:
            scores.plot([max(low, 0), min(high, 100)], [place] * 2, color=colour)
        scores.plot(values, [place] * len(values), ".", color=colour, alpha=0.5)
        scores.plot(mean, place, "|", color=colour, markersize=12, markeredgewidth=2)
        for panel, key in zip(curves, CURVES, strict=True):
            if line := band(row.runs, key, "num_tokens", 8):
                panel.plot(line["x"], line["mean"], color=colour)
    scores.set_yticks(range(len(rows)), [NAMES[row.method] for _, row in rows])
    for label, (index, _) in zip(scores.get_yticklabels(), rows, strict=True):
        label.set_color(f"C{index}")  # the key to the other panels
    scores.set(title="Test accuracy: seeds, mean, 95% interval", xlabel="%")
    scores.invert_yaxis()
    for panel, (key, title) in zip(curves, CURVES.items(), strict=True):
        panel.set(title=title, xlabel="sampled tokens")
        if key == "grad_norm":  # the losses' scales differ a hundredfold
            panel.set_yscale("log")
    save(figure, path)


def plot_sentiment(sentiment, path):
    figure, panel = pyplot.subplots(figsize=(6, 3.6), layout="constrained")
    for index, row in enumerate(sentiment.rows):
        for run in row.runs:
            label = NAMES[row.method] if run is row.runs[0] else None
            panel.plot(*frontier(run), ".-", color=f"C{index}", alpha=0.8, label=label)
    panel.set(
        title="A line for each seed",
        xlabel="KL from the start, a response",
        ylabel="sampled reward",
    )
    panel.legend(frameon=False)
    save(figure, path)


def save(figure, path):
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def finished(results):
    return {row.method: row.runs for row in results.rows if len(row.runs) == len(row.names) > 1}


def sections(stages, page):
    final, sentiment, control = stages[FINAL], stages[SENTIMENT], stages[CONTROL]
    has_runs = {stage: any(row.runs for row in results.rows) for stage, results in stages.items()}
    if has_runs[FINAL]:
        plot_final(final, plot := page.with_name(f"{page.stem}.png"))
        picture = f"![Each method's test accuracy, and its mean curves]({plot.name})"
        yield "Results", f"{stage_table(final, TASK_COLUMNS)}\n\n{picture}"

    claims = claims_table(findings(finished(final), finished(sentiment)))
    yield "The papers' claims", f"{claims}\n\n{RULE}"

    if finished(control):
        peers = at_one_rate(final, control)
        scores = stage_table(peers, TASK_COLUMNS, without=("Tokens", "Seconds"))
        found = [each for each in findings(finished(peers), {}) if each.verdict != UNFINISHED]
        parts = [ONE_RATE, scores, *([claims_table(found)] if found else [])]
        yield "The claims at one rate", "\n\n".join(parts)

    if has_runs[SENTIMENT]:
        plot_sentiment(sentiment, plot := page.with_name(f"{page.stem}_kl.png"))
        own = {
            "Steps": TASK_COLUMNS["Steps"],
            "Late sampled reward": (lambda run: late("reward", run), ".3f"),
            "Late KL a response": (lambda run: late("kl/unit", run), ".2f"),
            "Late length": (lambda run: late("completions/mean_length", run), ".1f"),
        }
        picture = f"![Reward against KL]({plot.name})"
        # Greedy responses end at the reward's ceiling, where a difference means nothing.
        scores = stage_table(sentiment, own, without=("Difference", "Verdict"))
        yield "Under a learned reward", f"{scores}\n\n{TWO_REWARDS}\n\n{picture}"
    if has_runs[SEARCH]:
        yield "The search for a learning rate", search_table(stages[SEARCH])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, default=FOLDER)
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "comparison.md")
    work = parser.parse_args()
    stages = {stage: read_results(Workdir(work.workdir / stage)) for stage in STAGES}
    text = "".join(f"\n## {title}\n\n{body}\n" for title, body in sections(stages, work.page))
    head = work.page.read_text("utf-8").partition(MARK)[0] if work.page.exists() else ""
    work.page.write_text(head + MARK + text, "utf-8")
    print(text)


if __name__ == "__main__":
    main()
