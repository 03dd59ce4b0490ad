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
const copiesOf = new Map(data.duplicates.flatMap((group) => group.map((image) => [image, group])));
const listed = new Map([...document.querySelectorAll(".card")].map((card) => [+card.dataset.image, card.firstElementChild]));
// Bitmaps stay decoded, where a browser would decode a large <img> again and again.
const sheets = await Promise.all(data.sheets.map((uri) =>
  createImageBitmap(new Blob([unpack(uri.split(",")[1], Uint8Array)], { type: "image/webp" }))));

const MARGIN = 38, MOST_ZOOM = 2000, MOST_CARDS = 30;
const canvas = $("canvas"), pen = canvas.getContext("2d");
const view = { x: 0.5, y: 0.5, zoom: 1, width: 0, height: 0 };
let colouring = colourings[0], onlyClass = null, query = "";
let shown = paths.map((_, image) => image); // those that the legend and the search leave
let tiles = [], tileSize = 0; // the thumbnails on the map now
let selected = null, hovered = null, drawing = false;

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const colourOf = (code) => (code < 0 ? data.neutral : data.palette[code % data.palette.length]);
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
  if (shown.length < paths.length) drawDots(paths.keys(), "#e6e9ed");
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
    pen.strokeStyle = "#1b2430";
    pen.beginPath();
    for (const other of neighboursOf(selected)) {
      pen.moveTo(x, y);
      pen.lineTo(...place(other));
    }
    pen.stroke();
    drawTile(selected, x, y, tileSize * 1.4, "#1b2430");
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

// The panel

function picture(image, className = "") {
  if (listed.has(image)) return Object.assign(listed.get(image).cloneNode(), { className });
  const [height, width] = shapes.subarray(2 * image, 2 * image + 2), factor = 192 / Math.max(height, width);
  const node = element("canvas", { className, width: Math.ceil(width * factor), height: Math.ceil(height * factor) });
  drawThumbnail(node.getContext("2d"), image, 0, 0, node.width, node.height);
  return node;
}

function cards(title, images) {
  const nodes = images.slice(0, MOST_CARDS).map((image) => {
    const name = element("span", {}, element("bdi", {}, fileName(image)));
    const card = element("button", { className: "card", title: paths[image] }, picture(image), name);
    card.dataset.image = image;
    return card;
  });
  return images.length ? [element("h3", {}, title), element("div", { className: "cards" }, ...nodes)] : [];
}

function describe(image) {
  const facts = colourings.filter(({ codes }) => codes[image] >= 0)
    .map(({ name, classes, codes }) => `${name}:\u00a0${classes[codes[image]]}`);
  const tags = Object.entries({ outliers: "unusual", blank: "blank", blurred: "blurred" })
    .filter(([list]) => data.flags[list].includes(image))
    .map(([, text]) => element("span", { className: "tag" }, text));
  return [
    picture(image, "portrait"),
    element("p", { className: "path" }, paths[image].slice(0, -fileName(image).length), element("b", {}, fileName(image))),
    element("p", { className: "soft fine" }, [`${shapes[2 * image + 1]} × ${shapes[2 * image]} px`, ...facts].join(" · ")),
    ...tags,
    ...cards("Copies", (copiesOf.get(image) ?? []).filter((other) => other !== image)),
    ...cards("Nearest neighbours", neighboursOf(image)),
  ];
}

function showDetails() {
  const image = hovered ?? selected;
  if (image !== null) {
    $("details").replaceChildren(...describe(image));
  } else if (query) {
    const count = element("p", { className: "soft" }, `${shown.length.toLocaleString("en")} of the names contain “${query}”.`);
    $("details").replaceChildren(count, ...cards("Matches", shown));
  }
  $("inspector").classList.toggle("open", selected !== null || query !== "");
}

function select(image) {
  [selected, hovered] = [image, null];
  showDetails();
  redraw();
}

// The legend and the search

function filter() {
  const wanted = (image) => (onlyClass ?? colouring.codes[image]) === colouring.codes[image];
  shown = [...paths.keys()].filter((image) => wanted(image) && paths[image].toLowerCase().includes(query));
  [...$("legend").children].forEach((button, code) => button.setAttribute("aria-pressed", code === onlyClass));
  redraw();
}

function colourBy(number, only = null) {
  [colouring, onlyClass, $("colouring").selectedIndex] = [colourings[number], only, number];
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

let dragged = null; // how far, since the pointer went down
canvas.onpointerdown = (event) => {
  dragged = { x: event.offsetX, y: event.offsetY, distance: 0 };
  canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = ({ offsetX: x, offsetY: y, isPrimary }) => {
  if (!isPrimary) return;
  if (dragged) {
    moveBy(x - dragged.x, y - dragged.y);
    dragged = { x, y, distance: dragged.distance + Math.hypot(x - dragged.x, y - dragged.y) };
    return;
  }
  const image = imageAt(x, y);
  if (image === hovered) return;
  hovered = image;
  canvas.style.cursor = image === null ? "" : "pointer";
  showDetails();
};
canvas.onpointerup = (event) => {
  if (dragged?.distance < 5) select(imageAt(event.offsetX, event.offsetY));
  dragged = null;
};
canvas.onpointerleave = canvas.onpointercancel = () => {
  dragged = hovered = null;
  showDetails();
};
canvas.addEventListener("wheel", (event) => {
  if (view.zoom === 1 && event.deltaY > 0) return; // with the whole map in view, the page scrolls on
  event.preventDefault();
  zoomBy(Math.exp(-event.deltaY / (event.deltaMode ? 12 : 350)), event.offsetX, event.offsetY);
}, { passive: false });
canvas.onkeydown = (event) => {
  const step = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] }[event.key];
  const factor = { "+": 1.6, "=": 1.6, "-": 1 / 1.6 }[event.key];
  if (event.ctrlKey || event.metaKey || !(step || factor)) return;
  event.preventDefault();
  step ? moveBy(...step) : zoomBy(factor);
};

$("zoom-in").onclick = () => zoomBy(1.6);
$("zoom-out").onclick = () => zoomBy(1 / 1.6);
$("zoom-reset").onclick = fit;
$("pictures").onchange = redraw;
$("colouring").onchange = () => colourBy($("colouring").selectedIndex);
$("close").onclick = () => $("inspector").classList.remove("open");
$("search").oninput = () => {
  query = $("search").value.trim().toLowerCase();
  filter();
  select(query && shown.length === 1 ? shown[0] : null);
};
document.addEventListener("click", ({ target }) => {
  const { image, cluster } = target.closest("button")?.dataset ?? {};
  if (image) {
    if (view.zoom > 1) [view.x, view.y] = points.subarray(2 * image, 2 * image + 2);
    select(+image);
  } else if (cluster) {
    colourBy(0, +cluster);
    fit();
    $("map").scrollIntoView({ behavior: "smooth", block: "center" });
  }
});

new ResizeObserver(() => {
  [view.width, view.height] = [canvas.clientWidth, canvas.clientHeight];
  [canvas.width, canvas.height] = [view.width * devicePixelRatio, view.height * devicePixelRatio];
  redraw();
}).observe(canvas);
$("colouring").append(...colourings.map(({ name }) => element("option", {}, name)));
colourBy(0);
