// The list of recent requests.

import { byId, html, patch } from "./dom.js";
import { duration, whole } from "./format.js";

const list = byId("requests");
let shown = [];

export function showRequests(requests, openId) {
  // On a busy server a row would otherwise be gone before it could be chosen.
  const pointedAt = matchMedia("(hover: hover)").matches && list.matches(":hover");
  const held = pointedAt || list.querySelector(":focus-visible") !== null;
  const latest = new Map(requests.map((request) => [request.id, request]));
  shown = held ? shown.map((request) => latest.get(request.id) ?? request) : requests;
  byId("held").hidden = !held;
  byId("no-requests").hidden = shown.length > 0;
  // The list is one stop for Tab, and the arrow keys move within it.
  const stop = shown.find((request) => request.id === openId) ?? shown[0];
  patch(list, shown.map((request) => row(request, request.id === openId, request === stop)));
}

function row(request, open, tabStop) {
  const time = new Date(1000 * request.arrival).toLocaleTimeString("en-GB");
  const tokens = `${whole(request.prompt_tokens)} / ${whole(request.completion_tokens)}`;
  const button = { type: "button", title: request.id, tabindex: tabStop ? 0 : -1 };
  return html(
    "tr",
    { "data-key": request.id, "aria-current": open ? "true" : null },
    html("td", {}, html("button", button, time)),
    html("td", {}, html("span", { class: `state ${request.state}` }, request.state)),
    html("td", { class: "number optional" }, request.parts || "–"),
    html("td", { class: "number optional" }, tokens),
    html("td", { class: "number" }, request.first_token_ms ? duration(request.first_token_ms) : "–"),
    html("td", { class: "number" }, duration(request.duration_ms)),
  );
}

export function focusRequests() {
  list.querySelector("[tabindex='0']")?.focus();
}

export function onRequestChosen(open) {
  list.addEventListener("click", (event) => {
    const row = event.target.closest("tr");
    if (row) open(row.dataset.key);
  });
  list.addEventListener("keydown", (event) => {
    const row = event.target.closest("tr");
    const next = { ArrowDown: row.nextSibling, ArrowUp: row.previousSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.querySelector("button").focus();
  });
}
