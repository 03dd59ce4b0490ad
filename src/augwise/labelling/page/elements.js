// Small helpers for drawing. Names are only ever set as text.

export const $ = (id) => document.getElementById(id);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const number = (value) => value.toLocaleString("en");

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A part is rebuilt only when what it shows has changed, so that polling takes neither the focus nor a click.
export function rebuild(node, shows, children) {
  const key = JSON.stringify(shows);
  if (node.shows !== key) node.replaceChildren(...children());
  node.shows = key;
}

export function paragraphs(node, sentences) {
  rebuild(node, sentences, () => sentences.filter(Boolean).map((text) => element("p", {}, text)));
}
