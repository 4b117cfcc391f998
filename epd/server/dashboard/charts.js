// Throughput and latency over the last minutes.

import { byId, html, patch, svg } from "./dom.js";
import { amount, duration, roundUp, sum } from "./format.js";

const RATE_STEPS = 5; // the headline rate is a mean over this many intervals

export function showCharts({ history: all, step_seconds: seconds }) {
  const busySteps = all.some(Boolean) ? all.length - all.findIndex(Boolean) : 0;
  const history = all.slice((-60 * Math.max(Math.ceil((busySteps * seconds) / 60), 1)) / seconds);
  const ago = `${(history.length * seconds) / 60} min ago`;
  const rate = (title, kind, field) => {
    const values = history.map((step) => (step?.[field] ?? 0) / seconds);
    const now = amount(sum(values.slice(-RATE_STEPS)) / RATE_STEPS);
    const note = `last ${RATE_STEPS * seconds} s`;
    return chart({ title, kind, ago, now, note, format: amount, values, peaks: values });
  };
  const latency = (title, kind, field) => {
    const waits = history.map((step) => step?.[field] ?? { count: 0, seconds: 0, longest: 0 });
    const count = sum(waits.map((wait) => wait.count));
    const values = waits.map((wait) => (1000 * wait.seconds) / (wait.count || 1));
    const peaks = waits.map((wait) => 1000 * wait.longest);
    const now = count ? duration((1000 * sum(waits.map((wait) => wait.seconds))) / count) : "–";
    const note = count ? `mean; longest ${duration(Math.max(...peaks))}` : "";
    return chart({ title, kind, ago, now, note, format: duration, values, peaks });
  };
  patch(byId("charts"), [
    rate("Tokens per second", "decode", "tokens"),
    rate("Requests per second", "encode", "finished"),
    latency("Time to first token", "prefill", "first_token"),
    latency("Inter-token latency", "pull", "gap"),
  ]);
}

function chart({ title, kind, ago, now, note, format, values, peaks }) {
  const highest = Math.max(...peaks);
  const top = roundUp(highest || 1);
  const columns = (series) =>
    series.map((value, x) => (value ? `M${x},100v${(-100 * value) / top}h0.85V100z` : "")).join("");
  const plot = svg(
    "svg",
    {
      viewBox: `0 0 ${values.length} 100`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `${title}, since ${ago}: at most ${format(highest)}`,
    },
    svg("path", { class: "grid", d: `M0,0H${values.length}M0,50H${values.length}` }),
    svg("path", { class: "peaks", d: columns(peaks) }),
    svg("path", { class: "values", d: columns(values) }),
  );
  return html(
    "figure",
    { class: `panel chart ${kind}` },
    html("figcaption", {}, title),
    html("p", {}, html("strong", {}, now), " ", html("span", { class: "muted" }, note)),
    html("div", { class: "plot" }, html("span", {}, highest ? format(top) : ""), plot),
    html("div", { class: "ends" }, html("span", {}, ago), html("span", {}, "now")),
  );
}
