"""The report's style sheet.

Every selector starts with &, which stands for the report's own id, so nothing else on a notebook's page is touched.
Text takes the page's colour and every tint is translucent, so one sheet suits light and dark pages alike.
"""

_HUES = {
    "conv": "59,130,246",
    "matmul": "139,108,246",
    "reduce": "16,165,125",
    "running": "16,165,125",
    "scatter": "226,84,152",
    "map": "14,160,200",
    "copy": "128,138,155",
    "library": "222,140,20",
    "loop": "175,100,215",
    "routine": "175,100,215",
    "branch": "175,100,215",
    "temporaries": "59,130,246",
    "results": "16,165,125",
    "constants": "139,108,246",
    "stray": "235,90,70",
}

SHEET = """
& {--rule:rgba(128,138,155,.3);--wash:rgba(128,138,155,.09);--hue:59,130,246;
  --mono:ui-monospace,SFMono-Regular,Menlo,Consolas,"DejaVu Sans Mono",monospace;
  font:14px/1.5 system-ui,-apple-system,"Segoe UI",Roboto,sans-serif;text-align:left;width:100%;
  container-type:inline-size;overflow-wrap:anywhere}
& * {box-sizing:border-box}
& h1,& h2,& p,& ul,& dl,& dd,& pre,& figure,& table {margin:0;padding:0;border:0;color:inherit;background:none}
& h1,& .tj-name {font:600 24px/1.25 var(--mono)}
& h2 {font-size:17px;font-weight:600;line-height:1.3;margin:32px 0 4px}
& a {color:inherit;text-decoration:none}
& code,& pre {font:12.5px/1.5 var(--mono);color:inherit;background:none;padding:0;border:0}
& code {white-space:pre-wrap}
& p code,& li code,& dd code,& .tj-prose code {background:var(--wash);border-radius:4px;padding:0 3px}
& pre {white-space:pre;overflow:auto;max-height:460px;margin-top:6px;padding:10px 12px;border-radius:6px;
  background:var(--wash);font-size:12px}
& summary {cursor:pointer;display:list-item;opacity:.72;font-size:13px;width:fit-content}
& summary:hover {opacity:1}
& ul {padding-left:20px;margin-top:8px}
& .tj-faint {opacity:.72}
& .tj-lead {opacity:.72;margin:4px 0 10px}
& .tj-facts {display:flex;flex-wrap:wrap;gap:10px;margin:16px 0 0}
& .tj-facts div {flex:1 1 100px;padding:9px 14px;border-radius:8px;background:var(--wash);font-size:12.5px}
& .tj-facts b {display:block;font-size:20px;font-weight:600;line-height:1.3;white-space:nowrap}
& .tj-contents {display:flex;flex-wrap:wrap;gap:2px 18px;margin-top:14px}
& .tj-contents a {border-bottom:1px solid var(--rule)}
& .tj-contents a:hover {border-color:currentColor}
& .tj-steps {display:grid;gap:16px;grid-template-columns:minmax(0,1fr);align-items:start}
& figure {overflow:auto;max-height:min(75vh,640px);padding:8px;border:1px solid var(--rule);border-radius:10px}
& svg {display:block;margin:0 auto;max-width:100%;height:auto}
& svg text {font:11px var(--mono);fill:currentColor}
& svg .tj-title {font-weight:700}
& svg .tj-slowed {fill:rgb(235,90,70);font-weight:700}
& .tj-frame {fill:rgba(var(--hue),.08);stroke:rgba(var(--hue),.85);stroke-width:1.2}
& .tj-box:hover>.tj-frame {fill:rgba(var(--hue),.18);stroke-width:2}
& .tj-loop>.tj-frame,& .tj-branch>.tj-frame {stroke-dasharray:6 4;fill:rgba(var(--hue),.05)}
& .tj-pill {fill:rgba(var(--hue),.2)}
& .tj-edge {color:#8b95a5}
& .tj-wire {fill:none;stroke:currentColor;stroke-width:1.2}
& .tj-head {fill:currentColor}
& .tj-back .tj-wire {stroke-dasharray:4 3}
& .tj-edge:hover {color:rgb(235,90,70)}
& .tj-edge:hover .tj-wire {stroke-width:3}
& .tj-cards {display:grid;gap:8px;grid-template-columns:minmax(0,1fr)}
& .tj-card {display:grid;gap:6px;grid-template-columns:minmax(0,1fr);padding:10px 14px;border-radius:8px;
  border:1px solid var(--rule);border-left:4px solid rgb(var(--hue));scroll-margin:16px}
& .tj-card:target {background:rgba(var(--hue),.1);border-color:rgb(var(--hue))}
& .tj-card.tj-stray {background:rgba(var(--hue),.07)}
& .tj-heading {display:flex;flex-wrap:wrap;align-items:baseline;gap:2px 10px}
& .tj-heading b {font-weight:600}
& .tj-heading code {margin-left:auto}
& .tj-chip {display:inline-block;min-width:24px;padding:0 7px;border-radius:5px;background:rgba(var(--hue),.2);
  font:600 12px/20px var(--mono);text-align:center;white-space:nowrap}
& a.tj-chip:hover {background:rgba(var(--hue),.4)}
& .tj-pair {white-space:nowrap;display:inline-block;margin:0 10px 3px 0}
& .tj-chips .tj-chip {margin:0 3px 3px 0}
& dl.tj-note {font-size:13px;gap:3px 10px}
& .tj-note dt {white-space:nowrap}
& dl {display:grid;grid-template-columns:max-content minmax(0,1fr);gap:1px 14px;align-items:baseline}
& dt {font-weight:400;float:none;width:auto;padding:0}
& dd {float:none;width:auto}
& .tj-lines {padding:6px 10px;border-radius:6px;background:var(--wash)}
& .tj-lines dt {font:12.5px/1.5 var(--mono);max-width:32cqw}
& .tj-lines dd code {background:none;padding:0}
& table {border-collapse:collapse;width:100%;table-layout:auto;font-size:13.5px}
& tr,& tr:hover {background:none}
& th,& td {padding:7px 16px 7px 0;text-align:left;vertical-align:baseline;border:0;
  border-bottom:1px solid var(--rule);max-width:none;white-space:normal}
& th {font-weight:600;font-size:12px;opacity:.72;white-space:nowrap}
& .tj-amount {white-space:nowrap;font-variant-numeric:tabular-nums}
& .tj-amount code {white-space:nowrap}
& .tj-bar {display:flex;gap:2px;height:14px;margin:10px 0;border-radius:7px;overflow:hidden}
& .tj-bar span {background:rgb(var(--hue));min-width:3px}
& .tj-dot {display:inline-block;width:10px;height:10px;margin-right:7px;border-radius:3px;background:rgb(var(--hue))}
& .tj-third {width:34%}
& .tj-fold {margin-top:10px}
& .tj-fold>summary {font-size:15px;font-weight:600;opacity:1}
& .tj-fold figure,& .tj-fold .tj-listed {position:static;max-height:560px;overflow:auto}
& .tj-apart {margin-top:14px}
@container (min-width:900px) {
& .tj-steps {grid-template-columns:fit-content(56%) minmax(0,1fr)}
& figure {position:sticky;top:12px;max-height:calc(100vh - 24px)}
}
@container (max-width:600px) {
& .tj-lines {grid-template-columns:minmax(0,1fr)}
& .tj-lines dt {max-width:none}
& .tj-heading code {margin-left:0}
& thead {display:none}
& tr {display:flex;flex-wrap:wrap;gap:2px 10px;padding:8px 0;border-bottom:1px solid var(--rule)}
& td {padding:0;border:0}
& .tj-third {width:100%}
}
""" + "".join(f"& .tj-{name} {{--hue:{hue}}}\n" for name, hue in _HUES.items())

# Only a page of its own has this.
PAGE_SHEET = """
:root {color-scheme:light dark}
body {margin:0 auto;max-width:1440px;padding:clamp(14px,3vw,36px);color:#1b2230;background:#fff}
@media (prefers-color-scheme:dark) {body {color:#dfe4ec;background:#12151b}}
"""
