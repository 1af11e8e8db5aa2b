"""The report's style sheet."""

STYLE = """
:root { color-scheme: light dark; --page: #fff; --panel: #f4f6f8; --line: #d8dee4; --ink: #1c2128;
  --faint: #59636e; --accent: #2563c9; --asked: #e7f0fd; --good: #17753a; --bad: #bf2430;
  --unsure: #8a5d00 }
@media screen and (prefers-color-scheme: dark) {
  :root { --page: #12161b; --panel: #1c222a; --line: #333c47; --ink: #e3e8ee; --faint: #9aa5b1;
    --accent: #6ea8fe; --asked: #1a2c47; --good: #56c878; --bad: #ff8a8a; --unsure: #e3b341 } }
* { box-sizing: border-box }
body { margin: 0 auto; max-width: 70rem; padding: 2rem 1.25rem; background: var(--page);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 1.7rem } h2 { margin: 2rem 0 .5rem; font-size: 1.15rem }
a { color: var(--accent) } summary { cursor: pointer }
.note { margin: .25rem 0; color: var(--faint); font-size: .85rem }
.bad { color: var(--bad); font-weight: 600 }
.chain { margin: 1rem 0; padding: .7rem 1rem; border-left: 4px solid; border-radius: 4px;
  background: var(--panel); color: var(--good) }
.chain.broken { color: var(--bad) } .chain.unsure { color: var(--unsure) }
.chain summary { font-weight: 600 } .chain p { color: var(--ink) }
.totals { display: flex; flex-wrap: wrap; gap: .6rem; margin: 1rem 0 .4rem }
.totals div { flex: 1 0 auto; padding: .6rem .9rem; border-radius: 6px; background: var(--panel) }
dt { color: var(--faint); font-size: .85rem } dd { margin: 0; font-size: 1.3rem; font-weight: 600 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(18rem, 1fr)); gap: 2rem;
  margin: 1.5rem 0 .5rem }
figure { margin: 0 } figcaption { margin-bottom: 1rem; font-weight: 600 }
.chart { display: grid; grid-template: 9rem auto / auto minmax(0, 1fr); gap: .3rem .5rem;
  color: var(--faint); font-size: .78rem }
.scale { display: flex; flex-direction: column; justify-content: space-between; line-height: 0;
  text-align: right; white-space: nowrap }
.bars { display: flex; border-block: 1px solid var(--line);
  background: linear-gradient(var(--line), var(--line)) center / 100% 1px no-repeat }
.bars div { display: flex; flex: 1; align-items: end; justify-content: center }
.bars div:hover { background: var(--asked) }
.bars i { width: 76%; max-width: 3rem; background: var(--accent); print-color-adjust: exact }
.days { grid-column: 2; display: flex; justify-content: space-between }
.days :only-child { margin: auto }
.table { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; border-bottom: 1px solid var(--line); text-align: right;
  white-space: nowrap }
th { color: var(--faint); font-size: .85rem }
tr > :first-child { padding-left: 0; text-align: left }
.conversation { border-bottom: 1px solid var(--line) }
.conversation > summary { display: grid; gap: 0 .75rem; padding: .45rem 0; align-items: baseline;
  grid-template-columns: .6rem 10rem minmax(0, 1fr) auto }
.conversation > summary::before { content: "\\25b8"; color: var(--faint) }
.conversation[open] > summary::before { content: "\\25be" }
.conversation > summary:hover { background: var(--panel) }
.conversation > div { padding: 0 0 1rem 1.35rem }
.first { display: flex; gap: .5rem } .first > span { flex: none; max-width: 50% }
.first > * { overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.tag { padding: .05rem .45rem; border: 1px solid var(--line); border-radius: 1rem;
  color: var(--faint); font-size: .78rem }
.head { margin: .6rem 0 .2rem; font-size: .85rem }
.head span { margin: 0 .2rem; color: var(--faint) }
.run, .conversation > div > .call { margin: .6rem 0; padding: 0 .9rem .4rem;
  border: 1px solid var(--line); border-radius: 6px }
.tool, .event { padding-left: .8rem; border-left: 3px solid var(--line) }
.event { border-color: var(--accent) }
.row { display: grid; grid-template-columns: 5.5rem minmax(0, 1fr); margin: .2rem 0;
  align-items: baseline }
.row > b, .aside > summary { color: var(--faint); font-size: .85rem; font-weight: 400 }
.row > div { padding: .25rem .6rem; border-radius: 4px; white-space: pre-wrap; overflow: clip }
.row:has(img) { align-items: start }
.user > div { background: var(--asked) } .thinking > div { color: var(--faint); font-style: italic }
.code > div { background: var(--panel); font: .85rem/1.5 ui-monospace, monospace }
@media screen { .code > div { max-height: 24rem; overflow: auto } }
img { display: block; max-width: 100%; max-height: 22rem; border-radius: 4px }
@media (max-width: 44rem) {
  .conversation > summary { grid-template-columns: .6rem minmax(0, 1fr) }
  .conversation > summary > * { grid-column: 2 } .row { display: block }
  .conversation > div { padding-left: 0 } }
"""
