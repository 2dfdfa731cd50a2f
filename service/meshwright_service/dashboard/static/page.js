// What every page does: it stays live, its filters apply as they are typed, and its forms act.
import "./actions.js";
import { get, poll } from "./poll.js";
import { morph } from "./morph.js";

// A page with no live part but the banner, which every page has, asks for that alone.
const isLive = document.querySelectorAll("main [data-live]").length > 1;
const parts = () => document.querySelectorAll(isLive ? "[data-live]" : "main [data-live]");

let shown = location.href;

async function refresh() {
  const address = location.href;
  const response = await get(isLive ? address : "/banner");
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  if (address !== location.href) return;
  for (const part of parts()) {
    // Old lines leave a log as new ones come, which must not happen to the one being read.
    const isHeld = address === shown && part.querySelector(".log")?.scrollTop < -4;
    part.classList.toggle("held", isHeld);
    const next = fresh.getElementById(part.id);
    if (next && !isHeld) morph(part, next);
  }
  shown = address;
  dispatchEvent(new Event("refreshed"));
}

function filter(event) {
  const form = event.target.closest("form[data-filter]");
  if (!form) return;
  event.preventDefault();
  history.replaceState(null, "", `?${new URLSearchParams([...new FormData(form)].filter(([, value]) => value))}`);
  refreshNow();
}

const pause = 1000 * (document.querySelector("main").dataset.pause ?? 1);
const refreshNow = poll(refresh, pause, { startsAtOnce: false });
addEventListener("input", filter);
addEventListener("submit", filter);
addEventListener("acted", refreshNow);
