// Keeps each element marked data-live as the server would render it now.
import { get, poll } from "./poll.js";

poll(async () => {
  const fresh = new DOMParser().parseFromString(await (await get(location.href)).text(), "text/html");
  const selection = getSelection();
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    const beingCopied = !selection.isCollapsed && selection.containsNode(part, true);
    if (!next || beingCopied || next.isEqualNode(part)) continue;
    const focused = part.contains(document.activeElement) && document.activeElement.getAttribute("href");
    part.replaceWith(next);
    if (focused) next.querySelector(`a[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  }
});
