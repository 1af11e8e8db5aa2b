"""Draws a layout's pieces as HTML that needs no script, and that loads nothing.

All text is escaped here, in `_spans`. The tags are ones that Jupyter keeps in a notebook that is
not trusted, so that code, tables and folds still work there, where the style sheet is removed.
"""

import base64
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from html import escape

import attrs

from llmevents.helpers import dumps
from llmevents.ui import palette
from llmevents.ui.layout import Layout
from llmevents.ui.pieces import IMAGE_BOX, Block, Piece, Span, Spans

_MAX_NESTING = 8
_SPACED = ("call", "output", "result")  # The style sheet already leaves room above these.
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TAGS = {"strong": "strong", "emphasis": "em", "strike": "del", "code": "code", "dim": "small"}


def _both(colours: Sequence[str | None]) -> str:
    return f"light-dark({colours[0]},{colours[1]})"


# Each `&` is the outermost element. Its class is doubled to outrank Jupyter's own rules. The
# selectors for a dark theme are JupyterLab's, VS Code's and Colab's.
_STYLE = f"""
& {{color-scheme:light;max-width:56rem;line-height:1.5;overflow-wrap:anywhere;margin:0 0 .3em;
--line:{_both(palette.LINE)};--shade:{_both(palette.SHADE)};--dim:{_both(palette.DIM)}}}
:is([data-jp-theme-light=false],.vscode-dark,[theme=dark]) & {{color-scheme:dark}}
& :is(p,pre,h1,h2,h3,h4,h5,h6) {{margin:0;padding:0;color:inherit;background:none;
white-space:pre-wrap;text-align:left}}
& :is(pre,code) {{font:.92em/1.45 var(--jp-code-font-family,monospace)}}
& code {{padding:.1em .3em;border-radius:4px;color:inherit;background:var(--shade)}}
& :is(h1,h2,h3,h4,h5,h6) {{font-size:1em;font-weight:600;line-height:1.4}}
& h1 {{font-size:1.5em}} & h2 {{font-size:1.3em}} & h3 {{font-size:1.12em}}
& a {{color:{_both(palette.LINK)};text-decoration:underline}}
& small {{font-size:.92em;color:var(--dim)}}
& img {{max-width:min(100%,{IMAGE_BOX[0]}px);max-height:{IMAGE_BOX[1]}px}}
& button {{font:inherit;padding:.2em .8em;cursor:pointer}}
& hr {{margin:0;border:0;border-top:1px solid var(--line)}}
& blockquote {{margin:0;padding:0 0 0 .8em;border-left:3px solid var(--line)}}
& table {{margin:0;border-collapse:collapse;table-layout:auto;font-size:1em;color:inherit}}
& :is(th,td) {{padding:.3em .8em;border:1px solid var(--line);overflow-wrap:break-word}}
& table tr {{background:none!important}} & th {{background:var(--shade)}}
& summary {{display:list-item;cursor:pointer;font-size:.92em}}
& details[open]>summary>span,& .le-fold:has(>details[open])>div {{display:none}}
& details[open]>summary::after {{content:"Show less"}}
& details>div {{max-height:30em;overflow:auto}}
& .le-gap {{margin-top:.7em}}
& .le-bold {{font-weight:600}}
& .le-thinking {{font-style:italic}}
& .le-item {{display:grid;grid-template-columns:minmax(1.6em,auto) minmax(0,1fr)}}
& .le-item>span {{padding-right:.4em;text-align:right}}
& .le-code {{padding:0 .9em;background:var(--shade)}}
& .le-top {{padding-top:.5em;border-radius:6px 6px 0 0}}
& .le-bottom {{padding-bottom:.6em;border-end-start-radius:6px;border-end-end-radius:6px}}
& .le-card {{margin-top:.6em;padding:.4em .8em .5em;border:1px solid var(--line);border-radius:6px}}
& .le-card>:is(.le-output,.le-result):not(.le-output+.le-output,.le-result+.le-result)
{{margin-top:.4em;padding-top:.4em;border-top:1px solid var(--shade)}}
& .le-waiting {{animation:llmevents-wait .7s infinite alternate}}
@keyframes llmevents-wait {{to {{opacity:.2}}}}
""".replace("&", ".llmevents.llmevents").replace("\n", "")


@attrs.frozen
class Row:
    """One piece as HTML and as plain text, or the three pieces of a folded text.

    Attributes:
        gap: It has a blank line above it.
    """

    piece: Piece
    html: str
    text: str
    gap: bool


def page_html(rows: Iterable[Row]) -> str:
    """Return one output's HTML, with each card's rows in a box."""
    parts, cards = [], 0
    for row in rows:
        ended = max(cards - row.piece.depth, 0)
        is_card = row.piece.kind == "call"
        parts += ["</div>" * ended, '<div class="le-card">' * is_card, row.html]
        cards += is_card - ended
    # Without these two classes, Jupyter would typeset whatever lies between two dollar signs.
    opening = '<div class="llmevents tex2jax_ignore mathjax_ignore">'
    return f"{opening}<style>{_STYLE}</style>{''.join(parts)}{'</div>' * cards}</div>"


def page_text(rows: Iterable[Row]) -> str:
    """Return the same as plain text, for a console or an export that shows no HTML."""
    return "\n".join("\n" * row.gap + row.text for row in rows).lstrip("\n")


def catch_up(layout: Layout, finished: dict[Piece, Row]) -> None:
    """Even a final piece can change, as when a call's arguments unfold to be approved."""
    for piece in layout.catch_up():
        finished.pop(piece, None)


def rows_of(layout: Layout, finished: dict[Piece, Row]) -> list[Row]:
    """Bring a layout up to date, and return its rows. `finished` caches those that are final."""
    catch_up(layout, finished)
    pieces = layout.pieces
    rows, remaining = [], pieces[::-1]
    while remaining:
        group = [remaining.pop()]
        if remaining and remaining[-1].kind == "fold":
            group.append(remaining.pop())
            if group[1].text.startswith("▾"):  # Open text is plain pieces, which follow.
                continue
            group.append(remaining.pop())
        # Long text moves from its last piece to its first, so the last one stands for all three.
        row = finished.get(group[-1])
        if not row:
            row = _text_row(pieces, *group) if len(group) > 1 else _row(group[0])
            if all(piece.final for piece in group):
                finished[group[-1]] = row
        if row.html:
            rows.append(row)
    return rows


def _text_row(pieces: list[Piece], head: Piece, button: Piece, tail: Piece) -> Row:
    """Return the row of a text that can fold. A saved notebook must hold all of it."""
    label, start, end = button.text, _row(head), _row(tail)
    if not (label and button.toggle):
        return end
    fold = f"<small>{escape(label.replace('▸', '…'))}</small>"
    # Each update closes an open fold, so text that is still growing is not worth sending. Arguments
    # are, because the reader may be asked to approve them.
    if tail.final or tail.kind == "arguments":
        button.toggle()
        opened = pieces[pieces.index(button) + 1 : pieces.index(tail) + 1]
        whole = "".join(_row(piece).html for piece in opened)
        button.toggle()
        summary = f"<span>{escape(label.removeprefix('▸ '))}</span>"
        colour = _colour(partial(palette.colour, button))
        fold = f"<details><summary{colour}>{summary}</summary><div>{whole}</div></details>"
    html = f'<div class="le-fold le-{tail.kind}">{start.html}{fold}{end.html}</div>'
    indent = "  " * tail.depth
    return Row(tail, html, f"{start.text}\n{indent}{label}\n{end.text}", start.gap)


def _row(piece: Piece) -> Row:
    blocks = piece.blocks()
    if not blocks:
        return Row(piece, "", "", gap=False)
    if piece.kind == "waiting":  # The style sheet moves it, so that waiting sends no updates.
        blocks = [attrs.evolve(blocks[0], spans=(Span("● ● ●"),))]
    content = "".join(_block(block, piece) for block in blocks)
    classes = f"le-{piece.kind}" + " le-bold" * (piece.kind in palette.BOLD)
    html = f'<div class="{classes}"{_colour(partial(palette.colour, piece))}>{content}</div>'
    text = "\n".join("".join(f"{m:3}" for m in block.markers) + block.text for block in blocks)
    indent = "  " * piece.depth
    return Row(piece, html, indent + text.replace("\n", "\n" + indent), blocks[0].gap)


def _block(block: Block, piece: Piece) -> str:
    html = _content(block, "pre" if piece.kind in palette.MONOSPACE else "p")
    levels = list(zip(block.nesting, block.markers, strict=True))[-_MAX_NESTING:]
    for kind, marker in reversed(levels):
        if kind == "quote":
            html = f"<blockquote>{html}</blockquote>"
        else:
            html = f'<div class="le-item"><span>{escape(marker)}</span><div>{html}</div></div>'
    return f'<div class="le-gap">{html}</div>' if block.gap and piece.kind not in _SPACED else html


def _content(block: Block, paragraph_tag: str) -> str:
    if block.image and block.image.data and block.image.media_type in _PICTURES:
        data = base64.b64encode(block.image.data).decode()
        return f'<img alt="image" src="data:{block.image.media_type};base64,{data}">'
    match block.kind:
        case "rule":
            return "<hr>"
        case "heading":
            return f"<h{block.level}>{_spans(block.spans)}</h{block.level}>"
        case "code":
            classes = "le-code" + " le-top" * (not block.continued)
            classes += " le-bottom" * (not block.continues)
            named = block.language and not block.continued
            language = f"<small>{escape(block.language)}</small>" if named else ""
            return f'<div class="{classes}">{language}{_lines("pre", block.spans)}</div>'
        case "table":
            rows = (
                "".join(map(partial(_cell, "td" if number else "th"), cells, block.align))
                for number, cells in enumerate(block.rows)
            )
            return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    return _lines(paragraph_tag, block.spans)


def _lines(tag: str, spans: Spans) -> str:
    """A browser ignores a newline at the start of a `pre`, and one at the end of any element."""
    html = _spans(spans)
    return f"<pre>\n{html}\n</pre>" if tag == "pre" else f"<p>{html}\n</p>"


def _cell(tag: str, spans: Spans, align: str) -> str:
    return f'<{tag} style="text-align:{escape(align)}">{_spans(spans)}</{tag}>'


def _spans(spans: Spans) -> str:
    parts = []
    for span in spans:
        html = escape(span.text, quote=False)
        for style in sorted(span.styles):
            html = f"<{_TAGS[style]}>{html}</{_TAGS[style]}>"
        if span.token and (colour := _colour(partial(palette.token_colour, span.token))):
            html = f"<span{colour}>{html}</span>"
        if isinstance(span.action, partial):  # Its arguments are those of `Bus.decide`.
            html = f'<button data-decision="{escape(dumps(span.action.args))}">{html}</button>'
        if span.link:
            to = escape(span.link)
            html = f'<a href="{to}" title="{to}" target="_blank" rel="noreferrer">{html}</a>'
        parts.append(html)
    return "".join(parts)


def _colour(choose: Callable[..., str | None]) -> str:
    """Return a `style` attribute with the colour that `choose(dark=)` gives for each theme."""
    colours = choose(dark=False), choose(dark=True)
    return f' style="color:{_both(colours)}"' if colours[0] else ""
