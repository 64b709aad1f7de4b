"""The page's tables and marked transcripts. Whatever comes from a user's files is escaped."""

from html import escape

from ds_train.metrics.alignment import Pair, line_up


def table(rows: list[list[str]], kind: str = "text") -> str:
    """Its first row is its header. One of the kind "numbers" scrolls on a narrow screen, and does not wrap."""
    if not rows:
        return ""
    header = _row(rows[0], "th")
    body = "".join(_row(row, "td") for row in rows[1:])
    return f'<div class="{kind}"><table>{header}{body}</table></div>'


def marked(reference: str, hypothesis: str) -> str:
    """The words that were heard, with the wrong ones marked and the missing ones struck out."""
    return " ".join(map(_marked_word, line_up(reference, hypothesis)))


def _marked_word(pair: Pair) -> str:
    if pair.heard == pair.said:
        return escape(pair.heard)
    if pair.heard:
        return f"<mark>{escape(pair.heard)}</mark>"
    return f"<del>{escape(pair.said)}</del>"


def _row(row: list[str], tag: str) -> str:
    cells = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
    return f"<tr>{cells}</tr>"
