// Makes an element like another by changing only what differs, so that focus, scrolling and typing survive.
export function morph(element, wanted) {
  if (element.isEqualNode(wanted)) return;
  if (element.nodeType !== Node.ELEMENT_NODE) {
    element.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of element.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "open") element.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  // A child with an id is matched by it, and the others in their order among those of their kind.
  const unused = Map.groupBy(element.childNodes, kindOf);
  const children = [...wanted.childNodes].map((child) => {
    const present = unused.get(kindOf(child))?.shift();
    if (present) morph(present, child);
    return present ?? child;
  });
  for (const child of [...unused.values()].flat()) child.remove();
  // An element that is moved loses its focus, so texts make way for elements.
  let place = element.firstChild;
  for (const child of children) {
    while (place && place !== child && place.nodeType === Node.TEXT_NODE && child.nodeType === Node.ELEMENT_NODE) {
      const text = place;
      place = place.nextSibling;
      text.remove();
    }
    if (place === child) place = place.nextSibling;
    else element.insertBefore(child, place);
  }
}

const kindOf = (node) => `${node.nodeName}#${node.id ?? ""}`;
