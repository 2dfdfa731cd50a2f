// The jobs that are ticked for comparing. They stay so through searches and from page to page.
const KEY = "meshwright_ticked";
const ticked = new Set(JSON.parse(sessionStorage.getItem(KEY)));
const form = document.getElementById("compare");
const [clear, compare] = form.querySelectorAll("button");

function show() {
  sessionStorage.setItem(KEY, JSON.stringify([...ticked]));
  for (const box of document.querySelectorAll(".tick input")) box.checked = ticked.has(box.value);
  compare.textContent = ticked.size ? `Compare ${ticked.size}` : "Compare";
  compare.disabled = ticked.size < 2;
  clear.hidden = ticked.size === 0;
}

function untick() {
  ticked.clear();
  show();
}

document.getElementById("jobs").addEventListener("change", ({ target }) => {
  ticked[target.checked ? "add" : "delete"](target.value);
  show();
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  location.assign(`/compare?${new URLSearchParams([...ticked].map((id) => ["job", id]))}`);
  untick();
});
clear.addEventListener("click", untick);
addEventListener("refreshed", show);
show();
