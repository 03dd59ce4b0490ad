// The map, and the panel that describes one image. Names are only ever set as text.
const $ = (id) => document.getElementById(id);

function unpack(base64, Type = Int32Array) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at); // Uint8Array.from is far slower
  return new Type(bytes.buffer);
}

const data = JSON.parse($("data").textContent);
const { paths } = data;
const points = unpack(data.points, Float32Array);
const shapes = unpack(data.shapes);
const neighbours = unpack(data.neighbours);
const colourings = data.colourings.map((colouring) => ({ ...colouring, codes: unpack(colouring.codes) }));
const copiesOf = new Map(data.duplicates.flatMap(({ members }) => members.map((image) => [image, members])));
const listed = new Map([...document.querySelectorAll(".card")].map((card) => [+card.dataset.image, card.firstElementChild]));
// Bitmaps stay decoded, where a browser would decode a large <img> again and again.
const sheets = await Promise.all(data.sheets.map((uri) =>
  createImageBitmap(new Blob([unpack(uri.split(",")[1], Uint8Array)], { type: "image/webp" }))));

const MARGIN = 38; // px around the map, so that the outermost thumbnails are whole
const MOST_ZOOM = 2000;
const MOST_ZOOM_TO_MATCHES = 8; // closer than this, a single match would be shown without its surroundings
const FIRST_CARDS = 30; // of a list in the side panel, which is redrawn as the pointer moves
const MORE_CARDS = 120; // for each press of "Show more"
const LONG = 2; // a picture with one side this many times the other does not fit a square
const LONGEST_CLICK = 5; // px that the pointer may move

const canvas = $("canvas"), pen = canvas.getContext("2d");
const view = { x: 0.5, y: 0.5, zoom: 1, width: 0, height: 0 };
let colouring = colourings[0], onlyClass = null, query = "";
let matches = [...paths.keys()]; // of the search
let shown = matches; // those of them that the legend leaves
let tiles = [], tileSize = 0; // the thumbnails on the map now
let selected = null, hovered = null, drawing = false;

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const colourOf = (code) => (code < 0 ? data.neutral : data.palette[code]);
const themeColour = (name) => getComputedStyle(canvas).getPropertyValue(name);
const number = (value) => value.toLocaleString("en");
const fileName = (image) => paths[image].split("/").pop();
const scaleX = () => (view.width - 2 * MARGIN) * view.zoom;
const scaleY = () => (view.height - 2 * MARGIN) * view.zoom;

function neighboursOf(image) {
  const count = neighbours.length / paths.length;
  return [...neighbours.subarray(image * count, (image + 1) * count)];
}

function placer() {
  const [across, down] = [scaleX(), scaleY()];
  return (image) => [
    view.width / 2 + (points[2 * image] - view.x) * across,
    view.height / 2 + (points[2 * image + 1] - view.y) * down,
  ];
}

function drawThumbnail(context, image, x, y, width, height) {
  const { thumbnail, columns } = data, place = image % columns ** 2;
  const [left, top] = [(place % columns) * thumbnail, Math.floor(place / columns) * thumbnail];
  const sheet = sheets[Math.floor(image / columns ** 2)];
  context.drawImage(sheet, left + 0.5, top + 0.5, thumbnail - 1, thumbnail - 1, x, y, width, height);
}

// The map

function redraw() {
  if (!drawing) requestAnimationFrame(draw);
  drawing = true;
}

function draw() {
  drawing = false;
  const place = placer(), visible = ([x, y]) => x > -99 && y > -99 && x < view.width + 99 && y < view.height + 99;
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  pen.clearRect(0, 0, view.width, view.height);
  const dot = Math.min(9, Math.max(1.5, 260 * Math.sqrt(view.zoom / paths.length)));
  const drawDots = (images, colour) => {
    pen.fillStyle = colour;
    for (const image of images) {
      const at = place(image);
      if (visible(at)) pen.fillRect(at[0] - dot / 2, at[1] - dot / 2, dot, dot);
    }
  };
  if (shown.length < paths.length) drawDots(paths.keys(), themeColour("--faint"));
  pen.globalAlpha = $("pictures").checked ? 0.35 : 0.85;
  const byClass = [];
  for (const image of shown) (byClass[colouring.codes[image] + 1] ??= []).push(image);
  byClass.forEach((images, code) => drawDots(images, colourOf(code - 1)));
  pen.globalAlpha = 1;

  tileSize = Math.min(88, (view.width < 600 ? 26 : 36) * view.zoom ** 0.35);
  tiles = $("pictures").checked ? chooseTiles((image) => visible(place(image))) : [];
  for (const { image, x, y } of tiles) drawTile(image, x, y, tileSize - 2, colourOf(colouring.codes[image]));
  if (selected !== null) {
    const [x, y] = place(selected);
    pen.strokeStyle = themeColour("--ink");
    pen.beginPath();
    for (const other of neighboursOf(selected)) {
      pen.moveTo(x, y);
      pen.lineTo(...place(other));
    }
    pen.stroke();
    drawTile(selected, x, y, tileSize * 1.4, themeColour("--ink"));
  }
}

function drawTile(image, x, y, size, colour) {
  pen.fillStyle = colour;
  pen.beginPath();
  pen.roundRect(x - size / 2, y - size / 2, size, size, 4);
  pen.fill();
  drawThumbnail(pen, image, x - size / 2 + 2, y - size / 2 + 2, size - 4, size - 4);
}

// Each cell of a grid shows the image nearest to its middle. The grid moves with the map, so dragging changes none.
function chooseTiles(visible) {
  const [across, down] = [scaleX() / tileSize, scaleY() / tileSize], cells = new Map();
  for (const image of shown.filter(visible)) {
    const [u, v] = [points[2 * image] * across, points[2 * image + 1] * down];
    const [column, row] = [Math.round(u), Math.round(v)], offset = Math.abs(u - column) + Math.abs(v - row);
    const key = column * 1e6 + row;
    if (!(cells.get(key)?.offset <= offset)) cells.set(key, { image, column, row, offset });
  }
  return [...cells.values()].map(({ image, column, row }) => ({
    image,
    x: view.width / 2 + (column - view.x * across) * tileSize,
    y: view.height / 2 + (row - view.y * down) * tileSize,
  }));
}

function imageAt(x, y) {
  const tile = tiles.find((each) => Math.max(Math.abs(each.x - x), Math.abs(each.y - y)) <= tileSize / 2);
  if (tile) return tile.image;
  const place = placer();
  let best = null, least = 12 ** 2;
  for (const image of shown) {
    const at = place(image), distance = (at[0] - x) ** 2 + (at[1] - y) ** 2;
    if (distance < least) [best, least] = [image, distance];
  }
  return best;
}

function moveBy(right, down) {
  view.x = Math.min(1, Math.max(0, view.x - right / scaleX()));
  view.y = Math.min(1, Math.max(0, view.y - down / scaleY()));
  redraw();
}

function zoomBy(factor, x = view.width / 2, y = view.height / 2) {
  const before = view.zoom;
  view.zoom = Math.min(MOST_ZOOM, Math.max(1, before * factor));
  const growth = view.zoom / before - 1;
  moveBy((view.width / 2 - x) * growth, (view.height / 2 - y) * growth);
  if (view.zoom === 1) fit();
}

function fit() {
  Object.assign(view, { x: 0.5, y: 0.5, zoom: 1 });
  redraw();
}

function bringIntoView(images) {
  const extents = [0, 1].map((axis) => {
    const values = Float32Array.from(images, (image) => points[2 * image + axis]).sort();
    return { middle: (values[0] + values.at(-1)) / 2, span: values.at(-1) - values[0] };
  });
  const [across, down] = extents;
  const zoom = Math.min(view.zoom, MOST_ZOOM_TO_MATCHES, 1 / across.span, 1 / down.span);
  if (zoom <= 1) return fit();
  Object.assign(view, { x: across.middle, y: down.middle, zoom });
  redraw();
}

// The lists and the panel

function picture(image) {
  if (listed.has(image)) return listed.get(image).cloneNode();
  const [height, width] = shapes.subarray(2 * image, 2 * image + 2), factor = 192 / Math.sqrt(height * width);
  const node = element("canvas", { width: Math.ceil(width * factor), height: Math.ceil(height * factor) });
  drawThumbnail(node.getContext("2d"), image, 0, 0, node.width, node.height);
  return node;
}

function shapeOf(image) {
  const [height, width] = shapes.subarray(2 * image, 2 * image + 2);
  return width > LONG * height ? "wide" : height > LONG * width ? "tall" : "square";
}

function enlarge(image) {
  $("enlarged").replaceChildren(picture(image), element("p", { className: "fine" }, paths[image]));
  $("enlarged").showModal();
}

function card(image) {
  const name = element("span", {}, element("bdi", {}, fileName(image)));
  const button = element("button", { className: "card", title: paths[image] }, picture(image), name);
  Object.assign(button.dataset, { image, shape: shapeOf(image) });
  return button;
}

function copyCard(image) {
  const label = colourings.find(({ name }) => name === "Label");
  const facts = [sizeOf(image), label?.classes[label.codes[image]]].filter(Boolean);
  const button = card(image);
  button.querySelector("bdi").textContent = paths[image];
  button.append(element("small", {}, facts.join(" · ")));
  return button;
}

function groupPanel(group) {
  const title = `${number(group.members.length)} ${group.exact ? "identical images" : "near duplicates"}`;
  const tags = [group.across_splits && "across splits", group.across_labels && "labels differ"].filter(Boolean);
  const heading = element("h3", {}, title, ...tags.map((text) => element("span", { className: "tag" }, text)));
  return element("div", { className: "panel" }, heading, ...cardList(group.members, copyCard));
}

// Turns `line` into "N of M" and a button that adds the next items to `list`, for as long as some are left.
function offerMore(line, list, items, build) {
  const onclick = () => {
    list.append(...items.slice(list.children.length, list.children.length + MORE_CARDS).map((item) => build(item)));
    offerMore(line, list, items, build);
  };
  line.hidden = list.children.length >= items.length;
  line.replaceChildren(`${number(list.children.length)} of ${number(items.length)}`, element("button", { onclick }, "Show more"));
}

function cardList(images, build = card) {
  const list = element("div", { className: "cards" }, ...images.slice(0, FIRST_CARDS).map((image) => build(image)));
  if (images.length <= FIRST_CARDS) return [list];
  const line = element("p", { className: "more soft" });
  offerMore(line, list, images, build);
  return [list, line];
}

const cards = (title, images) => (images.length ? [element("h3", {}, title), ...cardList(images)] : []);
const sizeOf = (image) => `${shapes[2 * image + 1]} × ${shapes[2 * image]} px`;

function describe(image) {
  const facts = colourings.filter(({ codes }) => codes[image] >= 0)
    .map(({ name, classes, codes }) => `${name}:\u00a0${classes[codes[image]]}`);
  const tags = Object.entries({ outliers: "unusual", blank: "blank", blurred: "blurred" })
    .filter(([list]) => data.flags[list].includes(image))
    .map(([, text]) => element("span", { className: "tag" }, text));
  const onclick = () => enlarge(image);
  return [
    element("button", { className: "portrait", title: "Enlarge", ariaLabel: "Enlarge", onclick }, picture(image)),
    element("p", { className: "path" }, paths[image].slice(0, -fileName(image).length), element("b", {}, fileName(image))),
    element("p", { className: "soft fine" }, [sizeOf(image), ...facts].join(" · ")),
    ...tags,
    ...cards("Copies", (copiesOf.get(image) ?? []).filter((other) => other !== image)),
    ...cards("Nearest neighbours", neighboursOf(image)),
  ];
}

function describeMatches() {
  const chosen = `${colouring.name.toLowerCase()} ${colouring.classes[onlyClass]}`;
  const among = onlyClass === null ? "" : ` ${number(shown.length)} of those are of ${chosen}.`;
  const count = `${number(matches.length)} of the names contain “${$("search").value.trim()}”.${among}`;
  return [element("p", { className: "soft" }, count), ...cards("Matches", shown)];
}

const hint = [...$("details").children];

function showDetails() {
  const image = hovered ?? selected;
  if (image !== null) $("details").replaceChildren(...describe(image));
  else $("details").replaceChildren(...(query ? describeMatches() : hint));
  $("inspector").classList.toggle("open", selected !== null || query !== "");
}

// On a narrow screen the panel is a sheet at the bottom, and the map must lie above it.
function keepMapAboveSheet() {
  const sheet = $("inspector").getBoundingClientRect();
  const covered = sheet.height > 0 && sheet.left === 0 && canvas.getBoundingClientRect().bottom > sheet.top;
  if (covered) $("map").scrollIntoView();
}

function select(image) {
  const focusWasInPanel = $("details").contains(document.activeElement);
  [selected, hovered] = [image, null];
  $("status").textContent = paths[image] ?? "";
  showDetails();
  if (focusWasInPanel) $("details").querySelector("button")?.focus();
  redraw();
}

// The legend and the search

// Without case and accents. macOS stores an accent apart from its letter, where a keyboard types them as one.
const searchable = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase().replaceAll("\\", "/");
const searchablePaths = paths.map(searchable);

// A search is of all images, so it lifts the legend's choice.
function search() {
  query = searchable($("search").value.trim());
  matches = [...paths.keys()].filter((image) => searchablePaths[image].includes(query));
  if (query) onlyClass = null;
  filter();
  select(query && matches.length === 1 ? matches[0] : null);
  if (query && matches.length) bringIntoView(matches);
  keepMapAboveSheet();
}

function filter() {
  shown = matches.filter((image) => onlyClass === null || colouring.codes[image] === onlyClass);
  showDetails();
  [...$("legend").children].forEach((button, code) => button.setAttribute("aria-pressed", code === onlyClass));
  redraw();
}

function colourBy(place, only = null) {
  colouring = colourings[place];
  onlyClass = only;
  $("colouring").selectedIndex = place;
  $("legend").replaceChildren(...colouring.classes.map((name, code) => {
    const onclick = () => {
      onlyClass = onlyClass === code ? null : code;
      filter();
    };
    return element("button", { onclick }, element("i", { style: `background: ${colourOf(code)}` }), name);
  }));
  filter();
}

// Input

const pressed = new Map(); // where each finger, or the mouse, that is down lies now
let travelled = 0; // px, since the first went down

// The middle of the pointers that are down, and how far they are apart.
function grip() {
  const [first, second = first] = pressed.values();
  return { x: (first.x + second.x) / 2, y: (first.y + second.y) / 2, spread: Math.hypot(first.x - second.x, first.y - second.y) };
}

function drag({ pointerId, offsetX: x, offsetY: y }) {
  const before = grip();
  pressed.set(pointerId, { x, y });
  const after = grip();
  travelled += Math.hypot(after.x - before.x, after.y - before.y);
  moveBy(after.x - before.x, after.y - before.y);
  if (before.spread && after.spread) zoomBy(after.spread / before.spread, after.x, after.y);
}

function hover(image) {
  if (image === hovered) return;
  hovered = image;
  canvas.style.cursor = image === null ? "" : "pointer";
  showDetails();
}

// Selects the next image to the right or down, or their opposites. The first is the one in the middle.
function step(right, down) {
  const place = placer(), [x, y] = selected === null ? [view.width / 2, view.height / 2] : place(selected);
  let best = selected, least = Infinity;
  for (const image of shown) {
    const [u, v] = place(image), along = (u - x) * right + (v - y) * down, aside = Math.abs((u - x) * down - (v - y) * right);
    // A step is half a thumbnail at least, or crossing a large map would take thousands. Zooming in reaches the rest.
    const ahead = selected === null || along > tileSize / 2, distance = Math.abs(along) + 2 * aside;
    if (ahead && distance < least) [best, least] = [image, distance];
  }
  if (best === null) return;
  select(best);
  const [u, v] = place(best);
  if (u < 0 || v < 0 || u > view.width || v > view.height) centreOn(best);
}

function centreOn(image) {
  if (view.zoom > 1) [view.x, view.y] = points.subarray(2 * image, 2 * image + 2);
}

canvas.onpointerdown = ({ pointerId, offsetX: x, offsetY: y }) => {
  travelled = pressed.size ? Infinity : 0; // a pinch is no click
  pressed.set(pointerId, { x, y });
  canvas.setPointerCapture(pointerId);
};
canvas.onpointermove = (event) => (pressed.has(event.pointerId) ? drag(event) : hover(imageAt(event.offsetX, event.offsetY)));
canvas.onpointerup = ({ pointerId, offsetX: x, offsetY: y }) => {
  if (!pressed.delete(pointerId) || travelled >= LONGEST_CLICK) return;
  select(imageAt(x, y));
  keepMapAboveSheet();
};
canvas.onpointerleave = canvas.onpointercancel = ({ pointerId }) => {
  pressed.delete(pointerId);
  hover(null);
};
canvas.addEventListener("wheel", (event) => {
  if (view.zoom === 1 && event.deltaY > 0) return; // with the whole map in view, the page scrolls on
  event.preventDefault();
  zoomBy(Math.exp(-event.deltaY / (event.deltaMode ? 12 : 350)), event.offsetX, event.offsetY);
}, { passive: false });
canvas.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const way = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  const factor = { "+": 1.6, "=": 1.6, "-": 1 / 1.6 }[event.key];
  if (way && event.shiftKey) moveBy(-60 * way[0], -60 * way[1]);
  else if (way) step(...way);
  else if (factor) zoomBy(factor, ...(selected === null ? [] : placer()(selected)));
  else if (event.key === "Enter") selected === null ? step(1, 0) : $("details").querySelector("button").focus();
  else if (event.key === "Escape") select(null);
  else return;
  event.preventDefault();
};
$("inspector").onkeydown = ({ key }) => {
  if (key === "Escape") canvas.focus();
};
$("enlarged").onclick = () => $("enlarged").close();

$("zoom-in").onclick = () => zoomBy(1.6);
$("zoom-out").onclick = () => zoomBy(1 / 1.6);
$("zoom-reset").onclick = fit;
$("pictures").onchange = redraw;
$("colouring").onchange = () => colourBy($("colouring").selectedIndex);
$("close").onclick = () => $("inspector").classList.remove("open");
$("search").oninput = search;
matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
document.addEventListener("click", ({ target }) => {
  const { image, cluster } = target.closest("button")?.dataset ?? {};
  if (image) {
    centreOn(image);
    select(+image);
  } else if (cluster) {
    $("search").value = "";
    search();
    colourBy(0, +cluster);
    fit();
    $("map").scrollIntoView({ behavior: "smooth", block: "center" });
  }
});

for (const each of document.querySelectorAll(".card")) each.dataset.shape = shapeOf(each.dataset.image);
for (const line of document.querySelectorAll("[data-list]")) {
  const { list } = line.dataset;
  if (list === "duplicates") offerMore(line, line.previousElementSibling, data.duplicates, groupPanel);
  else if (list in data.flags) offerMore(line, line.previousElementSibling, data.flags[list], card);
  else offerMore(line, line.previousElementSibling, data.duplicates[list].members, copyCard);
}
new ResizeObserver(() => {
  [view.width, view.height] = [canvas.clientWidth, canvas.clientHeight];
  [canvas.width, canvas.height] = [view.width * devicePixelRatio, view.height * devicePixelRatio];
  redraw();
}).observe(canvas);
$("colouring").append(...colourings.map(({ name }) => element("option", {}, name)));
colourBy(0);
