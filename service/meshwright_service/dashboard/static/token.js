// Shows a new token until it is put away. It is never stored, so no reload brings it back.
const place = document.getElementById("new-token");

addEventListener("acted", ({ detail: { form, answer } }) => {
  if (form.id === "add-user") form.reset();
  // An earlier token stays, since it may not have been copied yet.
  place.insertAdjacentHTML("afterbegin", answer.html); // The service has escaped all that is the user's.
  const box = place.firstElementChild;
  for (const other of [...place.children].slice(1)) if (other.dataset.shownOnce === box.dataset.shownOnce) other.remove();
  const [copy, done] = box.querySelectorAll("button");
  const token = box.querySelector("code");
  copy.addEventListener("click", async () => {
    getSelection().selectAllChildren(token);
    // A page has a clipboard only over TLS and on loopback.
    const isCopied = await navigator.clipboard?.writeText(token.textContent).then(() => true, () => false);
    copy.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Selected";
  });
  done.addEventListener("click", () => box.remove());
  copy.focus();
  box.scrollIntoView({ block: "nearest" });
});
