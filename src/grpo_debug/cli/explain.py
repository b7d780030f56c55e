"""`grpo-debug explain`"""

from __future__ import annotations

import json
import textwrap
from typing import TYPE_CHECKING, Annotated, Any

import typer

from grpo_debug import files
from grpo_debug.cli import terminal
from grpo_debug.cli.terminal import Format, FormatOption, PageOption
from grpo_debug.figures import text

if TYPE_CHECKING:
    from grpo_debug.learn.lesson import CheckCard, Lesson


def explain(
    name: Annotated[str | None, typer.Argument(metavar="[TOPIC|CHECK-ID]", help="Without it, they are listed.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every topic; with --html, the study sheet.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="Draws the experiment's inputs.")] = 0,
    output_format: FormatOption = Format.text,
    html: PageOption = None,
) -> None:
    """Answer an interview question, or explain a check, and show the answer by experiment."""
    from grpo_debug.learn.topics import BUGS, TOPICS
    from grpo_debug.logs.symptoms import SYMPTOMS

    if name and everything:
        terminal.fail("Give a topic or --all, not both.")
    if not name and not everything:
        if html:
            terminal.fail("Name a topic for the page, or give --all for the study sheet.")
        return _list(output_format)
    if name in SYMPTOMS and name not in BUGS and name not in TOPICS:
        terminal.fail(f"{name} is a symptom, with several causes. Explain one of: {', '.join(SYMPTOMS[name].checks)}.")
    name = name and terminal.require_known(name, [*TOPICS, *BUGS], "topic or check")
    topics = [BUGS[name].topic if name in BUGS else name] if name else list(TOPICS)
    with terminal.explained():
        terminal.require_free_for_page(html)
        with terminal.waiting("Loading torch…"):
            from grpo_debug.learn import lesson, sheet

            card = _card(name) if name and name in BUGS else None
        lessons = []
        for number, topic in enumerate(topics, 1):
            with terminal.waiting(f"Running the experiment for {topic} ({number} of {len(topics)})…"):
                lessons.append(lesson.run(topic, seed))
            if output_format is Format.text and not html:
                _show(lessons[-1], card)
        if html:
            files.write_text(html, sheet.render(lessons, card))
        if output_format is Format.json:
            found = [_as_json(each, card) for each in lessons]
            typer.echo(json.dumps({"schema": 1, **(found[0] if name else {"topics": found})}, allow_nan=False))
        elif html:
            terminal.line(f"Wrote {html}.")


def _list(output_format: Format) -> None:
    from grpo_debug.learn.topics import BUGS, TOPICS

    if output_format is Format.json:
        topics = [{"topic": topic.id, "question": topic.question} for topic in TOPICS.values()]
        return typer.echo(json.dumps({"schema": 1, "topics": topics, "checks": list(BUGS)}))
    console = terminal.output()
    text.labelled(console, [(topic.id, topic.question) for topic in TOPICS.values()])
    checks = textwrap.fill(f"Checks: {', '.join(BUGS)}", min(console.width, text.WIDEST), break_on_hyphens=False)
    terminal.line(f"\n{checks}\n\ngrpo-debug explain ratio-not-one\ngrpo-debug explain --all --html sheet.html")


def _card(check: str) -> CheckCard:
    from grpo_debug.check.rules import RULES
    from grpo_debug.learn.lesson import CheckCard
    from grpo_debug.learn.topics import BUGS

    rule, asked = RULES[check], BUGS[check]
    rows = [("Wrong:", rule.wrong), ("Effect:", rule.effect), ("Fix:", rule.fix)]
    return CheckCard(check, rule.level, [*rows, ("If asked:", f"{asked.question} {asked.answer}")])


def _as_json(lesson: Lesson, card: CheckCard | None) -> dict[str, Any]:
    return {
        "topic": card.id if card else lesson.topic.id,
        "answer": " ".join(words for _, words in card.rows[:3]) if card else lesson.topic.answer,
        "experiment": lesson.topic.id,
        "seed": lesson.seed,
        "measurements": lesson.measurements,
        "claims": [{"claim": claim, "holds": holds} for claim, holds in lesson.claims.items()],
    }


def _show(lesson: Lesson, card: CheckCard | None) -> None:
    from grpo_debug.figures import maths
    from grpo_debug.learn.lesson import NOT_SHOWN

    console, topic = terminal.output(), lesson.topic

    def section(heading: str, body: str = "") -> None:
        text.paragraph(console, f"\n{heading}", "bold cyan")
        if body:
            text.paragraph(console, body)

    if card:
        text.paragraph(console, f"{card.id} ({card.level})", "bold")
        text.labelled(console, card.rows)
        text.paragraph(console, "\nThe nearest topic:")
    text.paragraph(console, f"{topic.id}: {topic.question}", "bold")
    section("Say", topic.answer)
    section("Why")
    for step in topic.derivation:
        text.paragraph(console, f"\n    {maths.plain(step[1:])}\n" if step.startswith("$") else step)
    section(f"The experiment (seed {lesson.seed})", lesson.setup + "\n")
    for figure in lesson.figures:
        text.show(console, figure)
    text.paragraph(console, "What it shows", "bold cyan")
    text.labelled(console, [("✓", c) if holds else ("✗", f"{NOT_SHOWN}: {c}") for c, holds in lesson.claims.items()])
    section("The usual wrong answer", topic.wrong)
    section("The likely follow-up", f"{topic.follow_up}\n{topic.follow_up_answer}\n")
