"""Readings as one page: the runs' curves laid over each other, with each symptom's onset marked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

from grpo_debug.figures import page
from grpo_debug.figures.model import Plot, Series
from grpo_debug.figures.page import prose
from grpo_debug.logs import reading as readings
from grpo_debug.logs.log import Metric
from grpo_debug.logs.meanings import MEANINGS
from grpo_debug.logs.reading import Reading

_POINTS = 60
_WIDE_RANGED = ("grad_norm", "kl", "ratio", "sampler_gap")
_STYLE = """
.finding { border-left: 4px solid #0072b2; padding: .1em .9em; margin: .7em 0; break-inside: avoid }
.error { border-color: #c0392b } .warning { border-color: #e69f00 } .finding p + p { font-size: .9em; color: #444 }
"""


def _series(name: str, metric: Metric) -> Series:
    """A long curve becomes the means of stretches, in a band of their extremes, so that no spike is lost."""
    if len(metric) <= _POINTS:
        return Series(name, metric.steps.tolist(), metric.values.tolist())
    starts = np.linspace(0, len(metric), _POINTS, endpoint=False).astype(int)
    means = np.add.reduceat(metric.values, starts) / np.diff([*starts, len(metric)])
    low, high = (extreme.reduceat(metric.values, starts).tolist() for extreme in (np.minimum, np.maximum))
    return Series(name, metric.steps[starts].tolist(), means.tolist(), low, high)


def _plots(runs: Sequence[Reading]) -> Iterator[Plot]:
    parts = dict.fromkeys(name for run in runs for name in run.log.components if not name.endswith("/std"))
    for key, title in [*((key, meaning.title) for key, meaning in MEANINGS.items()), *((name, name) for name in parts)]:
        metrics = [(run.log.metrics | run.log.components).get(key) for run in runs]
        if not (values := [metric.values for metric in metrics if metric]):
            continue
        # A run that lacks the metric keeps its place, so that each run has one colour throughout.
        series = [
            _series(run.log.name * (len(runs) > 1), metric) if metric else Series("", [], [])
            for run, metric in zip(runs, metrics, strict=True)
        ]
        marks = [
            (sighting.step, symptom.id + f" (run {number})" * (len(runs) > 1))
            for number, (run, metric) in enumerate(zip(runs, metrics, strict=True), 1)
            for symptom, sighting in run.findings
            if sighting.metric is metric
        ]
        lowest, highest = min(part.min() for part in values), max(part.max() for part in values)
        usual = float(np.median(values[0]))
        log_y = key in _WIDE_RANGED and lowest > 0 and highest > 30 * usual
        yield Plot(title if key in parts else title[0].upper() + title[1:], "step", series, marks, bool(log_y))


def _verdict(run: Reading, heading: str) -> str:
    findings = "".join(
        f'<div class="finding {sighting.level}"><p><b>{sighting.level}: {symptom.id}</b>, from step {sighting.step}: '
        f"{escape(sighting.message)}.</p><p>Bugs that can cause it: {', '.join(symptom.checks)}. To tell: "
        f"<code>{readings.command(symptom)}</code><br>In correct code: {prose(symptom.otherwise)}</p></div>"
        for symptom, sighting in run.findings
    )
    lacks = [f"{', '.join(names)}: {reason}." for reason, names in run.lacks.items()]
    lists = {"Fine": run.fine, "Not checked": lacks, "On reading it": run.log.remarks}
    rest = "".join(f"<h3>{title}</h3>{page.bullets(items)}" for title, items in lists.items() if items)
    return (
        f"<h2>{escape(heading)} "
        f"<small>{escape(run.log.kind)}</small></h2><p>{readings.summary(run)}</p>{findings}{rest}"
    )


def _headline(run: Reading) -> str:
    found = dict.fromkeys(symptom.id for symptom, sighting in run.findings if sighting.level != "note")
    return readings.summary(run) + f" Found: {', '.join(found)}; see below the plots." * bool(found)


def render(runs: Sequence[Reading]) -> str:
    headings = [f"Run {number}: " * (len(runs) > 1) + run.log.name for number, run in enumerate(runs, 1)]
    overview = "".join(
        f"<li><b>{escape(name)}</b>: {_headline(run)}</li>" for name, run in zip(headings, runs, strict=True)
    )
    body = (
        f"<h1>Is this run healthy?</h1><ul>{overview}</ul><p>{readings.CAVEAT} A dashed line marks where a symptom "
        f"began.</p>"
        f"{page.figures(_plots(runs))}{''.join(map(_verdict, runs, headings))}"
    )
    return page.document(f"GRPO run: {', '.join(run.log.name for run in runs)}", body, _STYLE)
