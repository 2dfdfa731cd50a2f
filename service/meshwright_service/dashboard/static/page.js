// What every page does: it stays live, its filters apply as they are typed, and its forms act.
import "./actions.js";
import { get, poll } from "./poll.js";
import { morph } from "./morph.js";

const parts = () => document.querySelectorAll("[data-live]");

async function refresh() {
  const address = location.href;
  const fresh = new DOMParser().parseFromString(await (await get(address)).text(), "text/html");
  if (address !== location.href) return;
  const selection = getSelection();
  for (const part of parts()) {
    const next = fresh.getElementById(part.id);
    const isBeingCopied = !selection.isCollapsed && selection.containsNode(part, true);
    if (next && !isBeingCopied) morph(part, next);
  }
  offerToCompare();
}

function offerToCompare() {
  const form = document.getElementById("compare");
  if (form) form.querySelector("button").disabled = new FormData(form).getAll("job").length < 2;
}

function filter(event) {
  const form = event.target.closest("form[data-filter]");
  if (!form) return;
  event.preventDefault();
  history.replaceState(null, "", `?${new URLSearchParams(new FormData(form))}`);
  refreshNow();
}

const pause = 1000 * (document.querySelector("main").dataset.pause ?? 1);
const refreshNow = parts().length ? poll(refresh, pause, { startsAtOnce: false }) : () => {};
addEventListener("input", filter);
addEventListener("submit", filter);
addEventListener("change", offerToCompare);
addEventListener("acted", refreshNow);
