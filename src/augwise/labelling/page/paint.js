// The page on which masks are painted. A stroke is drawn at once, and saved through the connection's outbox.
import { Connection } from "./connection.js";
import { $, element, number, paragraphs, percent, rebuild } from "./elements.js";
import { Surface } from "./surface.js";

const KEYS = "1234567890";
const SEEN_MS = 300; // a prediction cannot be accepted before it could be seen
const ZOOM_STEP = 1.5;
const CLOSE_ZOOM = 4;
const WHOLE_SHARE = 0.5; // marks that cover more are drawn fainter, so that the image shows

const server = new Connection(render, (text) => (warning = text));
const surface = new Surface(beginStroke, endStroke);
let path = new URLSearchParams(location.hash.slice(1)).get("image");
let reason = ""; // why this image is shown
let brush = null; // the name of a class
let erasing = false;
let warning = "";
let marks = null; // of this image, as the server has them
let prediction = null; // as on the screen
let choosing = false;

// `load` runs whenever its key has changed. Only one is under way, and it is tried again if it fails.
function follower(keyOf, load) {
  let [loaded, busy] = [null, false];
  const isCurrent = () => loaded === keyOf();
  async function follow() {
    if (busy || isCurrent()) return;
    const key = keyOf();
    busy = true;
    try {
      await load(() => key === keyOf());
      loaded = key;
    } catch (error) {
      if (error.status === 404) path = null; // an address from before the images changed
      return;
    } finally {
      busy = false;
    }
    render();
  }
  return Object.assign(follow, { isCurrent });
}

async function ask(what, query) {
  const response = await fetch(`${what}?${new URLSearchParams(query)}`);
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error), { status: response.status });
  return answer;
}

async function decoded(source) {
  const picture = Object.assign(new Image(), { src: source });
  await picture.decode();
  return picture;
}

const followMarks = follower(
  () => JSON.stringify([path, server.state.revision, server.outbox.length]),
  async (isWanted) => {
    const found = await ask("marks", { path });
    const picture = found.png && (await decoded(found.png));
    if (!isWanted()) return;
    if (marks?.width !== found.width || marks.height !== found.height) surface.open(found.width, found.height);
    marks = found;
    const waiting = server.outbox.filter(({ action, body }) => action === "stroke" && body.path === path);
    surface.showMarks(picture, waiting.map(({ body }) => ({ ...body, colour: colourOf(body.label) })));
  },
);

const followPrediction = follower(
  () => JSON.stringify([path, server.state.revision, server.state.waiting, server.state.started]),
  async () => {
    const asked = path;
    const found = await ask("prediction", { path });
    if (found.png) await decoded(found.png);
    if (asked !== path) return;
    if (found.png !== prediction?.png) prediction = found.png ? { ...found, since: performance.now() } : null;
    if (prediction) $("prediction").src = prediction.png;
  },
);

const colourOf = (name) => server.state.classes.find((each) => each.name === name)?.colour ?? null;
const isPressed = (id) => $(id).getAttribute("aria-pressed") === "true";
const isReady = () => Boolean(marks) && $("photo").complete && $("photo").naturalWidth > 0;
const isSettled = () => !server.outbox.length && followMarks.isCurrent() && followPrediction.isCurrent();
const canAccept = () => Boolean(prediction) && isPressed("overlay") && isReady() && isSettled() && !marks.obstacle;

function beginStroke() {
  document.activeElement.blur();
  if (!isReady() || marks.obstacle || !(erasing || brush)) return null;
  const label = erasing ? null : brush;
  return { path, label, colour: colourOf(label) };
}

function endStroke({ colour, ...stroke }) {
  warning = "";
  server.send("stroke", stroke, stroke.label === null ? "Erased" : `Painted ${stroke.label}`);
}

function show(image, why = "") {
  if (surface.busy) return;
  if (image !== path) [marks, prediction] = [null, null];
  [path, reason] = [image, why];
  history.replaceState(null, "", `#${new URLSearchParams({ image })}`);
  render();
}

async function next() {
  if (choosing) return;
  choosing = true;
  render();
  try {
    const chosen = await ask("next", path ? { shown: path } : {});
    const doubted = "Of the images looked at so far, the prediction is least sure of this one.";
    if (chosen.path) show(chosen.path, chosen.doubted ? doubted : "");
    else show(path ?? server.state.marked[0], "No other image is left to mark.");
  } catch {
    // The connection says what is wrong.
  }
  choosing = false;
  if (path) render();
}

function accept() {
  if (!canAccept() || surface.busy || choosing || performance.now() - prediction.since < SEEN_MS) return;
  warning = "";
  server.send("accept", { path, classes: prediction.classes, png: prediction.png }, "Accepted");
  next();
}

function undo() {
  if (!server.history.length || server.outbox.length || surface.busy) return;
  warning = "";
  const image = server.history.at(-1).undo.body.path;
  if (image !== path) show(image);
  server.undo();
}

function choose(name) {
  [brush, erasing] = [name, false];
  render();
}

function toggle(id) {
  $(id).setAttribute("aria-pressed", !isPressed(id));
  render();
}

function resize(steps = 0) {
  $("size").stepUp(steps);
  surface.diameter = 2 ** $("size").valueAsNumber;
  surface.showRing();
}

function render() {
  renderSaving();
  const state = server.state;
  if (!state) return;
  if (!brush && !state.classes.length && !choosing && !marks) $("new-name").focus();
  if (!colourOf(brush) && !server.outbox.length) brush = state.classes[0]?.name ?? null;
  renderSide(state);
  if (!path) return void next();
  renderImage(state);
  followMarks();
  followPrediction();
}

function renderSaving() {
  const { state, problem, outbox } = server;
  $("alert").textContent = problem || warning || marks?.obstacle || "";
  $("alert").hidden = !$("alert").textContent;
  const changes = `${outbox.length} ${outbox.length === 1 ? "change" : "changes"}`;
  let text = state ? `Saved in ${state.file}` : "Connecting";
  if (outbox.length) text = problem ? `${changes} not saved yet` : "Saving";
  else if (problem) text = "Waiting";
  $("saved").textContent = text;
  $("saved").className = problem ? "bad" : outbox.length ? "" : "good";
}

function renderImage(state) {
  const source = `image?${new URLSearchParams({ path, stretch: Number(isPressed("stretch")), started: state.started })}`;
  if ($("photo").getAttribute("src") !== source) $("photo").src = source;
  $("sheet").classList.toggle("ready", isReady());
  $("sheet").classList.toggle("settled", isSettled());
  $("marks").hidden = !marks;
  $("marks").classList.toggle("whole", marks?.share > WHOLE_SHARE);
  $("prediction").hidden = !prediction || !isPressed("overlay");
  $("path").textContent = path;
  $("why").textContent = hint(state);
  $("accept").disabled = !canAccept();
  $("next").disabled = choosing;
}

function hint(state) {
  if (choosing) return "Choosing the next image";
  if (state.classes.length < 2) return "Name two classes or more, such as background and scratch.";
  if (!followPrediction.isCurrent()) return "Predicting";
  if (!prediction) return state.waiting ? "Learning from your masks" : "Paint a few strokes of each class.";
  return reason || "Paint where the prediction is wrong.";
}

function renderSide(state) {
  $("name").textContent = state.name;
  const shares = state.classes.map(({ name }) => prediction?.shares[prediction.classes.indexOf(name)]);
  $("classes").style.setProperty("--rows", state.classes.length);
  rebuild($("classes"), state.classes, () => state.classes.map(classRow));
  $("classes").querySelectorAll(".class").forEach((button, place) => {
    button.setAttribute("aria-pressed", !erasing && state.classes[place].name === brush);
    button.lastChild.textContent = shares[place] === undefined ? "" : share(shares[place]);
  });
  $("eraser").setAttribute("aria-pressed", erasing);
  $("undo").disabled = !server.history.length || server.outbox.length > 0;
  $("last").textContent = server.history.at(-1)?.summary ?? "";
  const markedRow = (image) =>
    element("li", {}, element("button", { ariaCurrent: image === path, title: image, onclick: () => show(image) }, image));
  rebuild($("marked"), [state.marked, path], () => state.marked.map(markedRow));
  $("count").textContent = number(state.marked_count);
  $("total").textContent = `of ${number(state.images)} images marked`;
  paragraphs($("warnings"), [state.waiting > 1 && `Still learning from ${number(state.waiting)} of them.`]);
  paragraphs($("failures"), state.failures.slice(0, 3));
  paragraphs($("model"), state.command && state.marked_count ? ["To measure every image:", state.command] : []);
}

// A lesion may be far less than one percent.
const share = (value) => (value < 0.1 ? `${(100 * value).toFixed(1)}%` : percent(value));

function classRow({ name, colour }, place) {
  const swatch = element("i");
  swatch.style.background = colour;
  const area = element("small", { title: "Its share of this image, as predicted" });
  const key = place < KEYS.length ? [element("kbd", {}, KEYS[place])] : [];
  const button = element("button", { className: "class", onclick: () => choose(name) });
  button.append(...key, swatch, element("span", {}, name), area);
  return element("li", {}, button);
}

const ACTIONS = {
  e: () => $("eraser").click(),
  u: undo,
  backspace: undo,
  enter: accept,
  s: next,
  p: () => toggle("overlay"),
  c: () => toggle("stretch"),
  z: () => $("zoom").click(),
  n: () => $("new-name").focus(),
  g: () => $("wanted").focus(),
  "[": () => resize(-2),
  "]": () => resize(2),
  "+": () => surface.zoom(ZOOM_STEP),
  "=": () => surface.zoom(ZOOM_STEP),
  "-": () => surface.zoom(1 / ZOOM_STEP),
  " ": () => surface.holdSpace(true),
};
const REPEATING = "[]+=- ";

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.target.closest("form")) return key === "escape" && event.target.blur();
  // A button that was reached by the keyboard keeps its own keys.
  if (!server.state || (event.target.matches("button") && ["enter", " "].includes(key))) return;
  const chosen = KEYS.includes(key) && server.state.classes[KEYS.indexOf(key)];
  let action = chosen ? () => choose(chosen.name) : ACTIONS[key];
  if ((event.ctrlKey || event.metaKey) && !event.altKey) action = key === "z" && !event.shiftKey && undo;
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || REPEATING.includes(key)) action();
});
addEventListener("keyup", (event) => event.key === " " && surface.holdSpace(false));
addEventListener("blur", () => surface.holdSpace(false));
addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());

$("new-class").onsubmit = (event) => {
  event.preventDefault();
  const name = $("new-name").value.trim().replace(/\s+/g, " ");
  $("new-name").value = "";
  if (!name || !server.state) return;
  [warning, brush, erasing] = ["", name, false];
  server.send("classes", { name });
};
$("go-to").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("wanted").value.trim();
  const found = text && (await ask("find", { text }).catch(() => null));
  if (!found) return;
  warning = found.path ? "" : `No image has "${text}" in its path.`;
  if (!found.path) return render();
  $("wanted").value = "";
  $("wanted").blur();
  show(found.path);
};
$("eraser").onclick = () => {
  erasing = !erasing;
  render();
};
$("zoom").onclick = () => (surface.zoomed ? surface.fit() : surface.zoom(CLOSE_ZOOM));
$("overlay").onclick = () => toggle("overlay");
$("stretch").onclick = () => toggle("stretch");
$("accept").onclick = accept;
$("next").onclick = next;
$("undo").onclick = undo;
$("size").oninput = () => resize();
$("photo").onload = render;
resize();
server.sync();
