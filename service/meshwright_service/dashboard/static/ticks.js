// The jobs that are ticked for comparing. They stay so through searches and from page to page.
import { get } from "./poll.js";

const KEY = "meshwright_ticked";
const ticked = new Set(JSON.parse(sessionStorage.getItem(KEY)));
const controls = document.getElementById("compare");
const [clear, compare] = controls.querySelectorAll("button");
const most = Number(controls.dataset.most);

function show() {
  sessionStorage.setItem(KEY, JSON.stringify([...ticked]));
  for (const box of document.querySelectorAll(".tick input")) box.checked = ticked.has(box.value);
  compare.textContent = ticked.size ? `Compare ${ticked.size}` : "Compare";
  compare.disabled = ticked.size < 2 || ticked.size > most;
  controls.querySelector("[role=status]").textContent = ticked.size > most ? `Up to ${most} can be compared. Untick ${ticked.size - most}.` : "";
  clear.hidden = ticked.size === 0;
}

function untick() {
  ticked.clear();
  show();
}

// A ticked job that is not in the list is on another page of it, or has been deleted.
async function untickDeleted() {
  const listed = new Set([...document.querySelectorAll(".tick input")].map((box) => box.value));
  const unlisted = [...ticked].filter((id) => !listed.has(id)).slice(0, 200);
  if (!unlisted.length) return;
  // The page's own refresh says so if the service does not answer.
  const deleted = await get(`/deleted?${query(unlisted)}`).then((response) => response.json(), () => []);
  for (const id of deleted) ticked.delete(id);
  show();
}

const query = (ids) => new URLSearchParams(ids.map((id) => ["job", id]));

document.getElementById("jobs").addEventListener("change", ({ target }) => {
  ticked[target.checked ? "add" : "delete"](target.value);
  show();
});
compare.addEventListener("click", () => location.assign(`/compare?${query([...ticked])}`));
clear.addEventListener("click", untick);
addEventListener("refreshed", show);
addEventListener("refreshed", untickDeleted);
show();
