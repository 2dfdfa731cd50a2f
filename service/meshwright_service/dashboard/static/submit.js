// Only a plan, or a sweep's list of runs, has a button to submit. It lasts only as long as the fields that it is for.
const DRAFT = "meshwright_draft";
const [text, file, answer, source] = ["job", "file", "answer", "source"].map((id) => document.getElementById(id));
const unplanned = answer.firstElementChild;
const forgetPlan = () => answer.replaceChildren(unplanned);

// The tab keeps what was typed. Another job's file takes its place only once that is edited.
if (!source && text.value === text.defaultValue) text.value = sessionStorage.getItem(DRAFT) || text.value;
text.form.addEventListener("input", ({ target }) => answer.contains(target) || forgetPlan());
text.addEventListener("input", () => {
  if (location.search) history.replaceState(null, "", location.pathname);
  sessionStorage.setItem(DRAFT, text.value.slice(0, 2 ** 20));
});
document.querySelector("[data-busy]")?.addEventListener("click", forgetPlan);

file.addEventListener("change", async () => {
  if (!file.files.length) return;
  // The service refuses a file that is too large, so there is no need to read all of one.
  const bytes = new Uint8Array(await file.files[0].slice(0, 2 ** 20).arrayBuffer());
  const encoding = { 255: "utf-16le", 254: "utf-16be" }[bytes[0]] ?? "utf-8";
  text.value = new TextDecoder(encoding).decode(bytes);
  file.value = "";
  source?.remove();
  text.dispatchEvent(new Event("input", { bubbles: true }));
});

addEventListener("acted", ({ detail }) => {
  forgetPlan();
  const isSame = ([name, value]) => detail.fields[name] === value;
  const fields = [...new FormData(text.form)];
  if (fields.length !== Object.keys(detail.fields).length || !fields.every(isSame)) return;
  answer.innerHTML = detail.answer.html; // The service has escaped all that is the user's.
  answer.scrollIntoView({ block: "nearest" });
});
