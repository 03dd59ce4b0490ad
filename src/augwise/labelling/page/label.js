// The labelling page. Names are only ever set as text.
import { Connection } from "./connection.js";

const $ = (id) => document.getElementById(id);
const VIEWS = ["one", "batch", "doubted", "labelled"];
const CLASS_KEYS = [..."1234567890qwertyiopadfghjklxbm"]; // without the letters of the commands
const LARGE = 1200, SMALL = 320, PRELOADED = 4;
const REASONS = {
  random: "Drawn at random, to measure accuracy",
  coverage: "Typical of images not yet covered",
  uncertain: "The classifier is unsure",
  rare: "Perhaps of a rare class",
};

const server = new Connection(render, warn);
const display = { stretch: false, bands: [] };
let view = "one";
let opened = null; // an image that was opened from a list, in place of the queue's
let ticked = { path: null, names: [] }; // of a multi-label task: the classes chosen so far for this image
let list = { items: [], name: null }; // the cards of the other views, and the class that they are of
let leftOut = new Set(); // of a batch
let warning = "", warningTimer, listRequests = 0, listIsStale = false, undosWanted = 0;

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A part is rebuilt only when what it shows has changed, so that polling takes neither the focus nor a click.
function rebuild(node, shows, children) {
  const key = JSON.stringify(shows);
  if (node.shows !== key) node.replaceChildren(...children());
  node.shows = key;
}

const percent = (share) => `${Math.round(100 * share)}%`;
const inWords = (names) => names.join(", ") || "no finding";
const classNames = () => server.state.classes.map(({ name }) => name);

function imageUrl(path, size) {
  const bands = display.bands.map((band) => ["band", band]);
  const fields = Object.entries({ path, size, stretch: +display.stretch, started: server.state.started });
  return `image?${new URLSearchParams([...fields, ...bands])}`;
}

// A class named by one digit has that digit for its key.
function classKeys() {
  const names = classNames(), free = CLASS_KEYS.filter((key) => !(/\d/.test(key) && names.includes(key)));
  return names.map((name) => (/^\d$/.test(name) ? name : free.shift()));
}

// The queue as it will be once the outbox is empty, so that the next image never waits for the server.
function upcoming() {
  const gone = new Set(server.outbox.flatMap(({ body }) => [
    ...(body.changes ?? []).map(({ path }) => path), ...(body.skip ?? []),
  ]));
  return server.state.queue.filter(({ path }) => !gone.has(path));
}

const current = () => opened ?? (view === "one" ? upcoming()[0] : undefined);

// Drawing

function render() {
  const { state, outbox, history, problem } = server;
  $("alert").textContent = problem || warning;
  $("alert").hidden = !$("alert").textContent;
  if (!state) return;
  if (undosWanted && !outbox.length) return undo(undosWanted--);
  const waiting = outbox.length ? (problem ? `Not saved: ${outbox.length} waiting` : "Saving…") : "";
  $("saved").textContent = waiting || (problem ? "Not connected" : `${state.labelled ? "Saved in" : "Labels go to"} ${state.file}`);
  $("saved").className = problem ? "bad" : outbox.length ? "" : "good";
  $("name").textContent = state.name;
  $("doubted-count").textContent = state.doubted || "";
  $("last").textContent = history.at(-1)?.summary ?? "";
  $("undo").disabled = !history.length;
  for (const button of $("views").children) button.setAttribute("aria-current", button.dataset.view === view);

  const item = current();
  if (item && ticked.path !== item.path) ticked = { path: item.path, names: item.labels ?? [] };
  $("one").hidden = !item;
  $("many").hidden = Boolean(item) || view === "one";
  $("done").hidden = Boolean(item) || view !== "one" || outbox.length > 0;
  $("unskip").hidden = !state.skipped;
  $("unskip").textContent = `Bring back the ${state.skipped} that you skipped`;
  if (item) renderImage(item);
  else if (view !== "one") renderList();
  renderClasses(item);
  renderProgress(state);
  if (!outbox.length && (listIsStale || (view !== "one" && !list.items.length && list.fits < state.fits))) loadList();
}

function renderImage(item) {
  const { multilabel, classes, bands } = server.state, url = imageUrl(item.path, LARGE);
  if ($("picture").getAttribute("src") !== url) {
    Object.assign($("picture"), { src: url, alt: item.path });
    $("picture").classList.toggle("loading", !$("picture").complete);
    for (const { path } of upcoming().slice(0, PRELOADED)) new Image().src = imageUrl(path, LARGE);
  }
  $("path").textContent = $("path").title = item.path;
  const reason = item.labels ? `Labelled ${inWords(item.labels)}` : REASONS[item.chosen_by] ?? "Chosen by you";
  $("why").textContent = classes.length ? reason : "Add a class, then press its key";
  $("skip").firstChild.textContent = opened ? "Back" : "Skip";
  $("accept").disabled = !multilabel && !item.guess;
  $("accept").firstChild.textContent = multilabel ? `Save ${inWords(ticked.names)}` : item.guess ?? "No guess";
  $("bands").hidden = bands === 1 || bands === 3;
  rebuild($("bands"), bands, () => ["Bands", ...["Red", "Green", "Blue"].map((colour) => {
    const options = Array.from({ length: bands }, (_, band) => element("option", { value: band }, `${colour[0]} ${band + 1}`));
    return element("select", { ariaLabel: `${colour} band` }, element("option", { value: "" }, `${colour[0]} auto`), ...options);
  })]);
}

function renderClasses(item) {
  const { classes } = server.state, keys = classKeys();
  rebuild($("classes"), classNames(), () => classNames().map((name, place) => element("li", {},
    element("button", { className: "class", onclick: () => pick(name) },
      element("kbd", {}, keys[place] ?? "·"), element("span", {}, name), element("small")),
    element("button", { className: "edit", title: "Rename", ariaLabel: `Rename ${name}`, onclick: () => askName(name) }, "✎"),
  )));
  $("classes").style.setProperty("--rows", classes.length);
  document.querySelectorAll(".class").forEach((button, place) => {
    const { name, count, recall } = classes[place];
    button.lastChild.textContent = count;
    button.title = recall === null ? name : `${name}: about ${percent(recall)} are found`;
    button.style.setProperty("--likely", percent(new Map(item?.likely).get(name) ?? 0));
    button.setAttribute("aria-pressed", item ? ticked.names.includes(name) : view !== "one" && list.name === name);
  });
}

function renderProgress({ labelled, images, expected, notes }) {
  $("count").textContent = labelled.toLocaleString("en");
  $("total").textContent = `of ${images.toLocaleString("en")} labelled`;
  $("expected").hidden = !expected;
  rebuild($("warnings"), notes, () => notes.map((text) => element("p", {}, text)));
  if (!expected) return;
  const { accuracy, low, high } = expected;
  $("accuracy").textContent = percent(accuracy);
  $("interval").textContent = `${percent(low)} to ${percent(high)}, on the unlabelled images`;
  Object.assign($("meter").firstChild.style, { left: percent(low), width: percent(high - low) });
  $("meter").lastChild.style.left = percent(accuracy);
}

function renderList() {
  const { items, name } = list;
  const [heading, hint, ifEmpty] = {
    batch: [
      name === null ? "Batch" : `Are these all ${name}?`,
      "Click those that are not, and confirm the rest. A class's key shows its batch.",
      "There is no likely image to show. Label a few of each class first.",
    ],
    doubted: ["Doubted labels", "The classifier disagrees with these. Often it is the one that errs.", "No label is in doubt."],
    labelled: [
      name === null ? "Your latest labels" : `Labelled ${name}`,
      "Click an image to change its label. A class's key shows that class alone.",
      "There are none yet.",
    ],
  }[view];
  $("heading").textContent = heading;
  $("hint").textContent = items.length || list.fits === undefined ? hint : ifEmpty;
  $("confirm").hidden = view !== "batch" || !items.length;
  $("confirm").firstChild.textContent = `Confirm ${items.length - leftOut.size}`;
  $("cards").className = view;
  rebuild($("cards"), [view, items, display], () => items.map(card));
  if (view !== "batch") return;
  document.querySelectorAll(".card").forEach((node, place) => node.setAttribute("aria-checked", !leftOut.has(items[place].path)));
}

function card(item) {
  const onclick = () => {
    if (view !== "batch") opened = item;
    else if (!leftOut.delete(item.path)) leftOut.add(item.path);
    render();
  };
  const button = element("button", { className: "card", title: item.path, role: view === "batch" ? "checkbox" : null, onclick },
    element("img", { src: imageUrl(item.path, SMALL), alt: item.path }));
  if (view === "labelled" || (view === "batch" && server.state.multilabel)) {
    button.append(element("span", {}, inWords(item.labels ?? item.guess)));
  }
  const choices = view !== "doubted" ? [] : [["Keep", item.labels], ["Change to", item.guess]].map(([verb, names]) =>
    element("button", { onclick: () => save(item, names) }, `${verb} ${inWords(names)}`));
  return element("div", {}, button, ...choices);
}

function warn(text) {
  warning = text;
  clearTimeout(warningTimer);
  if (text) warningTimer = setTimeout(warn, 8000, "");
  render();
}

// Actions

async function loadList() {
  listIsStale = false;
  if (view === "one") return;
  const request = ++listRequests, query = new URLSearchParams(list.name === null ? {} : { class: list.name });
  list.fits = undefined;
  const response = await fetch(`list/${view}?${query}`).catch(() => null), found = response?.ok && await response.json();
  if (request !== listRequests) return;
  [list, leftOut] = [found || { ...list, fits: -1 }, new Set()];
  if (found) render();
}

function show(next, name = null) {
  [view, opened, list, listIsStale] = [next, null, { items: [], name }, true];
  listRequests++;
  render();
}

// While nothing can be saved, one change may wait, and no more are taken on.
const online = (action) => (...values) => (server.problem && server.outbox.length) || action(...values);

const save = online((item, labels) => {
  const change = { path: item.path, labels, was: item.labels, chosen_by: item.chosen_by };
  [opened, ticked, listIsStale] = [null, { path: null, names: [] }, true];
  server.send("labels", { changes: [change] }, `${inWords(labels)} ← ${item.path.split("/").pop()}`);
});

function pick(name) {
  const item = current();
  if (!item) return view === "one" || show(view, view === "labelled" && list.name === name ? null : name);
  if ($("picture").classList.contains("loading")) return; // nobody has seen this image yet
  if (!server.state.multilabel) return save(item, [name]);
  ticked.names = classNames().filter((each) => ticked.names.includes(each) !== (each === name));
  render();
}

const accept = online(() => {
  const item = current();
  if (item) {
    const names = server.state.multilabel ? ticked.names : item.guess;
    return names && !$("picture").classList.contains("loading") && save(item, names);
  }
  if (view !== "batch" || !list.items.length) return;
  const changes = list.items.filter(({ path }) => !leftOut.has(path))
    .map(({ path, guess }) => ({ path, labels: guess, was: null, chosen_by: "grid" }));
  [list, listIsStale] = [{ items: [], name: list.name }, true];
  server.send("labels", { changes, ask: [...leftOut] }, `${list.name} ← ${changes.length} images`);
});

const skip = online(() => {
  const item = current();
  if (opened) return back();
  if (item) server.send("skips", { skip: [item.path] }, `Skipped ${item.path.split("/").pop()}`);
});

// What is still on its way is undone once it has arrived.
const undo = online(() => {
  if (server.outbox.length) return undosWanted++;
  [opened, listIsStale] = [null, true];
  server.history.length ? server.undo() : render();
});

function back() {
  if (!opened) return show("one");
  [opened, ticked] = [null, { path: null, names: [] }];
  render();
}

function askName(name) {
  $("old-name").textContent = $("renamed").value = name;
  $("rename").showModal();
  $("renamed").select();
}

function toggleStretch() {
  $("stretch").setAttribute("aria-pressed", (display.stretch = !display.stretch));
  render();
}

const toggleZoom = () => $("zoom").setAttribute("aria-pressed", $("picture").classList.toggle("zoomed"));

function moveAmongCards(right, down) {
  const cards = [...document.querySelectorAll(".card")], at = cards.indexOf(document.activeElement);
  const columns = getComputedStyle($("cards")).gridTemplateColumns.split(" ").length;
  cards[at < 0 ? 0 : at + right + down * columns]?.focus();
}

// Input

const COMMANDS = new Map(Object.entries({
  Enter: accept,
  Escape: back,
  Backspace: undo,
  u: undo,
  s: skip,
  c: toggleStretch,
  z: toggleZoom,
  n: () => $("new-name").focus(),
  v: () => show(VIEWS[(VIEWS.indexOf(view) + 1) % VIEWS.length]),
  ArrowLeft: () => moveAmongCards(-1, 0),
  ArrowRight: () => moveAmongCards(1, 0),
  ArrowUp: () => moveAmongCards(0, -1),
  ArrowDown: () => moveAmongCards(0, 1),
}));

addEventListener("keydown", (event) => {
  const { target, ctrlKey, metaKey, altKey, repeat } = event;
  if (!server.state || $("rename").open || altKey) return;
  if (target.matches("input, select")) return event.key === "Escape" && target.blur();
  if (event.key === "Enter" && target.matches("button:not([role=checkbox])")) return;
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key, keys = classKeys();
  // The digit row counts as digits also where the layout puts other signs on it.
  const name = classNames()[keys.indexOf(event.code.startsWith("Digit") ? event.code.at(-1) : key)];
  const action = ctrlKey || metaKey ? key === "z" && undo : name === undefined ? COMMANDS.get(key) : () => pick(name);
  if (!action) return;
  event.preventDefault();
  if (!repeat || key.startsWith("Arrow")) action(); // a held key must not label a run of images
});

// After a click, Enter should still accept, and not press the same button again.
addEventListener("click", ({ target, detail }) => detail && target.closest("button")?.blur());

$("new-class").onsubmit = (event) => {
  event.preventDefault();
  const name = $("new-name").value.trim();
  if (!name || server.problem) return;
  $("new-name").value = "";
  $("new-name").blur();
  server.send("classes", { add: [name] }, `Added ${name}`);
};
$("rename").onsubmit = online(() => {
  const [old, name] = [$("old-name").textContent, $("renamed").value.trim()];
  if (!name || name === old) return;
  [opened, ticked, list, listIsStale] = [null, { path: null, names: [] }, { items: [], name: null }, true];
  server.send("rename", { old, name }, `Renamed ${old} to ${name}`);
});
$("rename").onclose = () => document.activeElement.blur();
$("bands").onchange = ({ target }) => {
  const selects = [...$("bands").children];
  // The first band that is chosen is shown alone, in gray.
  if (!target.value || !display.bands.length) for (const select of selects) select.value = target.value;
  display.bands = target.value ? selects.map(({ value }) => value) : [];
  target.blur();
  render();
};
$("picture").onload = () => $("picture").classList.remove("loading");
$("picture").onerror = () => {
  $("picture").classList.add("loading");
  $("picture").removeAttribute("src"); // so that the next poll tries again
  $("alert").textContent = server.problem || `${$("picture").alt} cannot be shown. Skip it.`;
  $("alert").hidden = false;
};
$("stage").onpointermove = ({ clientX, clientY }) => {
  const { left, top } = $("stage").getBoundingClientRect();
  $("picture").style.transformOrigin = `${clientX - left}px ${clientY - top}px`;
};
$("views").onclick = ({ target }) => target.closest("button") && show(target.closest("button").dataset.view);
$("cancel").onclick = () => $("rename").close();
$("unskip").onclick = () => server.send("skips", { restore: "all" });
$("picture").onclick = $("zoom").onclick = toggleZoom;
$("accept").onclick = $("confirm").onclick = accept;
$("stretch").onclick = toggleStretch;
$("skip").onclick = skip;
$("undo").onclick = undo;

await server.sync();
if (server.state && !server.state.classes.length) $("new-name").focus();
