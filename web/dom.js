// Building the page. Strings only ever become text nodes, so a file's name or an error cannot add markup.

/** `description` is a tag with its classes, such as `div.pdit-card`. Children that are false or null are left out. */
export function element(description, attributes = {}, ...children) {
  const [tag, ...classes] = description.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made.addEventListener(name, value);
    else if (name === "style") Object.entries(value).forEach((property) => made.style.setProperty(...property));
    else if (value != null) made.setAttribute(name, value);
  }
  return fill(made, ...children);
}

export function fill(parent, ...children) {
  parent.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return parent;
}

/** A part of the page that is drawn again only when its data changes, so that selections and open details last. */
export function part(draw) {
  const root = element("div.pdit-part");
  let drawn;
  const update = (data) => {
    if (drawn === JSON.stringify(data)) return;
    drawn = JSON.stringify(data);
    fill(root, data && draw(data));
  };
  return { root, update };
}

export const section = (title, ...children) => element("section", {}, element("h3", {}, title), children);
export const muted = (...children) => element("div.pdit-muted", {}, children);
export const row = (left, right) => element("div.pdit-row", {}, element("span", {}, left), element("span.pdit-muted", {}, right));
export const percent = (share) => `${Math.round(100 * share)}%`;
export const seconds = (count) => `${Number(count.toPrecision(3))} s`;
export const bytes = (count) => (count >= 1e9 ? `${(count / 1e9).toFixed(1)} GB` : count >= 1e6 ? `${Math.round(count / 1e6)} MB` : "under 1 MB");

export function bar(label, ...pieces) {
  const spans = pieces.map(([kind, share]) => element(`span.pdit-${kind}`, { style: { width: percent(share) } }));
  return element("div.pdit-bar", { role: "img", "aria-label": label }, spans);
}
