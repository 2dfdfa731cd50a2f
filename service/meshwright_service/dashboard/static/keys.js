// The rows of keys and values in the form for a new sweep, and the fields that only a random search has.
const rows = document.getElementById("keys");
const add = document.getElementById("add-key");
const { form } = add;
let made = rows.children.length;

function show() {
  add.disabled = rows.children.length >= Number(rows.dataset.most);
  for (const button of rows.querySelectorAll("button")) button.disabled = rows.children.length === 1;
  const isRandom = form.elements.search.value === "random";
  Object.assign(document.getElementById("draws"), { hidden: !isRandom, disabled: !isRandom });
}

add.addEventListener("click", () => {
  const row = rows.appendChild(rows.firstElementChild.cloneNode(true));
  for (const input of row.querySelectorAll("input")) Object.assign(input, { name: input.name.replace(/\d+$/, made), value: "" });
  made++;
  row.querySelector("input").focus();
  show();
});
rows.addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  target.closest("li").remove();
  add.dispatchEvent(new Event("input", { bubbles: true }));
  add.focus();
});
form.addEventListener("input", show);
show();
