// Poll the server, and keep the page's parts in step.

import { get, hasKey, setKey } from "./api.js";
import { showCharts } from "./charts.js";
import { byId, html, patch, setText } from "./dom.js";
import { startPlayground } from "./playground.js";
import { focusRequests, onRequestChosen, showRequests } from "./requests.js";
import { showTopology } from "./topology.js";
import { waterfall } from "./waterfall.js";

const POLL_MS = 1000;

// The open request's id is the URL's fragment, so that a waterfall can be linked to.
const openId = () => new URLSearchParams(location.hash.slice(1)).get("request");

function open(id) {
  history.replaceState(null, "", `#${new URLSearchParams({ request: id })}`);
  return refresh();
}

function showConnection(kind, text) {
  byId("connection").className = `state ${kind}`;
  setText(byId("connection"), text);
  document.querySelector("main").classList.toggle("stale", kind === "dead");
}

function setLocked(locked) {
  const changed = byId("login").hidden === locked;
  byId("login").hidden = !locked;
  document.querySelector("main").hidden = locked;
  if (!locked) return;
  showConnection("starting", "locked");
  setText(byId("login-error"), hasKey() ? "That key is wrong." : "");
  if (changed) byId("key").focus();
}

async function refreshTrace() {
  const id = openId();
  if (!id) return;
  const trace = await get(`cluster/requests/${encodeURIComponent(id)}`).catch((error) => {
    if (error.status !== 404) throw error;
  });
  // What is on show stays, also once the server has forgotten it.
  if (id !== openId() || (!trace && byId("trace-id").textContent === id)) return;
  const absent = html("p", { class: "muted empty" }, "This request has no trace: it is being planned, was refused, or is too old.");
  setText(byId("trace-id"), id);
  patch(byId("waterfall"), trace ? waterfall(trace) : [absent]);
}

async function refresh() {
  try {
    const [state] = await Promise.all([get("dashboard/state"), refreshTrace()]);
    setLocked(false);
    const ready = state.workers.filter((worker) => worker.state === "ready");
    const stages = state.text_only ? ["P", "D"] : ["E", "P", "D"];
    const serving = stages.every((stage) => ready.some(({ role }) => role.includes(stage)));
    showConnection(serving ? "ready" : "starting", serving ? "live" : "a stage has no worker");
    setText(byId("model"), state.model);
    setText(byId("shape"), state.topology);
    document.body.classList.toggle("text-only", state.text_only);
    showTopology(state);
    showCharts(state);
    showRequests(state.requests, openId());
  } catch (error) {
    if (error.status === 401) return setLocked(true);
    showConnection("dead", "no answer; retrying");
    console.warn(error);
  }
}

async function poll() {
  if (!document.hidden && byId("login").hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

function startTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const isDark = () => (localStorage.getItem("theme") ?? (system.matches && "dark")) === "dark";
  const apply = () => {
    document.documentElement.style.colorScheme = isDark() ? "dark" : "light";
    byId("theme").setAttribute("aria-pressed", isDark());
  };
  byId("theme").addEventListener("click", () => {
    // Back at the system's choice, the page follows it again.
    if (isDark() !== system.matches) localStorage.removeItem("theme");
    else localStorage.setItem("theme", system.matches ? "light" : "dark");
    apply();
  });
  system.addEventListener("change", apply);
  apply();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  byId("key").value = "";
  refresh();
});
byId("trace").addEventListener("keydown", (event) => {
  if (event.key === "Escape") focusRequests();
});
onRequestChosen(async (id) => {
  await open(id);
  byId("trace").focus({ preventScroll: true });
  byId("trace").scrollIntoView({ block: "nearest" });
});
startPlayground(open, refresh);
startTheme();
poll();
