// Ask about a dropped, pasted or chosen file, and stream the answer.

import { Refusal, chat } from "./api.js";
import { byId, html } from "./dom.js";

const CLIP_NAME = /\.(mp4|m4v|mov|webm|mkv)$/i; // not every system gives these a type

let file = null;
let asking = null; // the AbortController of the open request

const isClip = ({ type, name }) => type.startsWith("video/") || CLIP_NAME.test(name);

function attach(chosen) {
  const preview = byId("preview");
  if (preview.firstChild) URL.revokeObjectURL(preview.firstChild.src);
  preview.replaceChildren();
  file = document.body.classList.contains("text-only") ? null : (chosen ?? null);
  byId("file-name").textContent = file?.name ?? "Drop or choose an image or clip";
  byId("remove").hidden = !file;
  byId("low-detail").disabled = Boolean(file && isClip(file));
  if (!file) return;
  const view = html(isClip(file) ? "video" : "img", { src: URL.createObjectURL(file), alt: "" });
  view.addEventListener("error", () => (view.hidden = true)); // the server reads more formats
  preview.append(view);
}

async function mediaPart() {
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Refusal(400, `${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
  if (isClip(file)) return { type: "video_url", video_url: { url } };
  const detail = byId("low-detail").checked ? "low" : "auto";
  return { type: "image_url", image_url: { url, detail } };
}

async function ask(signal, show) {
  // The id is chosen here, so that the waterfall can grow before the first token.
  const name = `playground-${crypto.getRandomValues(new Uint32Array(1))[0].toString(16)}`;
  const question = { type: "text", text: byId("question").value };
  const body = {
    messages: [{ role: "user", content: file ? [await mediaPart(), question] : [question] }],
    max_tokens: byId("max-tokens").valueAsNumber || null,
    temperature: 0,
    request_id: name,
  };
  const answer = byId("answer");
  show(`chatcmpl-${name}`);
  for await (const text of chat(body, signal)) {
    const following = answer.scrollTop + answer.clientHeight >= answer.scrollHeight - 8;
    const shown = answer.firstChild ? text : text.trimStart();
    if (shown) answer.append(shown);
    if (following) answer.scrollTop = answer.scrollHeight;
  }
}

function setAsking(controller) {
  asking = controller;
  byId("send").textContent = asking ? "Stop" : "Ask";
  byId("send").formNoValidate = Boolean(asking);
  byId("answer").setAttribute("aria-busy", Boolean(asking));
}

/** `show` gets the id of each request as it is sent, and `onEnd` is called when it has ended. */
export function startPlayground(show, onEnd) {
  const panel = byId("playground");
  attach(null);
  byId("ask").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (asking) return asking.abort();
    byId("answer").textContent = byId("answer-error").textContent = "";
    setAsking(new AbortController());
    panel.scrollIntoView(); // and with it the waterfall below
    try {
      await ask(asking.signal, show);
    } catch (error) {
      const cause = error instanceof Refusal ? error.message : "The connection to the server broke.";
      if (!asking.signal.aborted) byId("answer-error").textContent = cause;
    }
    setAsking(null);
    onEnd();
  });
  byId("question").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!asking) byId("ask").requestSubmit();
  });
  byId("choose").addEventListener("click", () => byId("file").click());
  byId("file").addEventListener("change", ({ target }) => {
    attach(target.files[0] ?? file);
    target.value = ""; // or the same file could not be chosen again
  });
  byId("remove").addEventListener("click", () => {
    attach(null);
    byId("choose").focus();
  });
  panel.addEventListener("paste", (event) => {
    if (event.clipboardData.files.length) attach(event.clipboardData.files[0]);
  });
  // Anywhere on the page: a browser would answer a near miss by leaving for the file.
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      panel.classList.toggle("dropping", type === "dragover");
      if (type !== "drop") return;
      attach(event.dataTransfer.files[0]);
      byId("question").focus();
    });
  }
}
