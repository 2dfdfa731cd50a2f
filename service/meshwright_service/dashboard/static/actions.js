// Sends the forms that change something, with the key that signing in with the token left in this browser.
const KEY = "meshwright_key";
const NOTES = "meshwright_notes";

const handedOver = document.cookie.match(new RegExp(`(?:^|; )${KEY}=(\\w+)`));
if (handedOver) {
  localStorage.setItem(KEY, handedOver[1]);
  document.cookie = `${KEY}=; Max-Age=0; Path=/`;
}
if (!("mayAct" in document.body.dataset)) localStorage.removeItem(KEY);
const showRole = () => document.body.classList.toggle("acting", KEY in localStorage);
showRole();
addEventListener("storage", showRole);
document.getElementById("sign-out").addEventListener("submit", () => {
  localStorage.removeItem(KEY);
  sessionStorage.clear();
});

// A browser may keep a page alive for its Back button whatever the headers say. The session may have ended since.
addEventListener("pagehide", ({ persisted }) => (document.body.hidden = persisted));
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

// What the last action had to say, such as that a resume reshapes the schedule.
const notes = document.getElementById("notes");
notes.textContent = sessionStorage.getItem(NOTES);
notes.hidden = !notes.textContent;
sessionStorage.removeItem(NOTES);

// An error lasts until its form is edited, or until the job has moved on and the button that caused it is gone.
const causes = new Map();
addEventListener("input", ({ target }) => target.form?.querySelector("[role=alert]")?.setAttribute("hidden", ""));
addEventListener("refreshed", () => causes.forEach((button, alert) => (alert.hidden ||= !button.isConnected)));

addEventListener("submit", async (event) => {
  const { target: form, submitter: button } = event;
  const path = button?.getAttribute("formaction") ?? form.getAttribute("action");
  if (!path?.startsWith("/actions/")) return;
  event.preventDefault();
  if (form.ariaBusy || (button?.dataset.ask && !confirm(button.dataset.ask))) return;
  const alert = form.querySelector("[role=alert]");
  const label = button?.textContent;
  const fields = Object.fromEntries(new FormData(form, button));
  [alert.hidden, form.ariaBusy] = [true, "true"];
  if (button?.dataset.busy) button.textContent = button.dataset.busy;
  const answer = await send(path, fields);
  if (!answer.location) form.ariaBusy = null;
  if (button?.dataset.busy) button.textContent = label;
  if (answer.error) {
    // Planning takes a while, and its error is about a text that may have been mended meanwhile.
    if (path === "/actions/plan" && fields.job !== new FormData(form).get("job")) return;
    causes.set(alert, button ?? form);
    [alert.textContent, alert.hidden] = [answer.error, false];
    alert.scrollIntoView({ block: "nearest" });
  } else if (answer.location) {
    sessionStorage.setItem(NOTES, answer.notes.join("\n"));
    location.assign(answer.location);
  } else {
    dispatchEvent(new CustomEvent("acted", { detail: { form, fields, answer } }));
  }
});

async function send(path, fields) {
  try {
    const headers = { "X-Meshwright-Key": localStorage.getItem(KEY) ?? "" };
    const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(fields) });
    if (response.status === 401) return { error: "You are signed out. Sign in again in another tab, and repeat this." };
    const answer = await response.json();
    // Other refusals, such as that of a priority which is too high, leave the key as good as it was.
    if (answer.is_key_refused) localStorage.removeItem(KEY);
    showRole();
    return answer;
  } catch {
    return { error: "The service did not answer. Try again." };
  }
}
