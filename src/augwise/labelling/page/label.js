// The labelling page: its four views, and the keys and clicks that act on them.
import { Connection } from "./connection.js";
import { $, element, number, percent, rebuild } from "./elements.js";
import { renderProgress } from "./progress.js";
import { CardSights, Sight } from "./seen.js";

const VIEWS = ["one", "batch", "doubted", "labelled"];
const CLASS_KEYS = [..."1234567890qwertyiopadfghjklxb"]; // without the letters of the commands
const LARGE = 1200; // px, the short side of the one image
const SMALL = 320; // and of a card
const PRELOADED = 4; // images of the queue, so that the next shows at once
const CARDS_AT_ONCE = 120;
const SMALLEST_CARD = 4.5; // rem. A batch shrinks to fit the screen, but no further than this.
const SMALLEST_CAPTIONED_CARD = 7;
const CARD_GAP = 10;
const WARNING_MS = 8000;
const HINT_MS = 1500;
const REASONS = {
  random: "Drawn at random, to measure accuracy",
  coverage: "Typical of images not yet covered",
  uncertain: "The classifier is unsure",
  rare: "Perhaps of a rare class",
};

const server = new Connection(render, warn);
const display = { stretch: false, bands: [] };
const imageSight = new Sight(render);
const guessSight = new Sight(render);
const cardSights = new CardSights(render);

let view = "one";
let showsMap = false;
let opened = null; // an image that was opened from a list, in place of the queue's
let shown = null; // the large image, with the guess that it had when it appeared
let ticked = []; // of a multi-label task: the classes chosen so far for that image
let list = emptyList(); // the cards of the other views
const leftOut = new Set(); // the paths that are crossed out in a batch
let listIsStale = false;
let listRequests = 0;
let knownIds = new Map(); // by name, of the classes in all of the above
let dismissed = ""; // an offer that was turned down
let undosWanted = 0;
let warning = "";
let warningTimer, hintTimer;

function emptyList(name = null) {
  return { items: [], name, total: 0, most: CARDS_AT_ONCE };
}

const inWords = (names) => names.join(", ") || "no finding";
const fileName = (item) => item.path.split("/").pop();
const isTyped = () => server.state.task === "number";
const classNames = () => server.state.classes.map(({ name }) => name);
const idsOf = (names) => names && names.map((name) => knownIds.get(name) ?? name);
const crossed = () => list.items.map(({ path }) => path).filter((path) => leftOut.has(path));
const cardPictures = () => [...$("cards").querySelectorAll("img")];

function imageUrl(path, size) {
  const bands = display.bands.map((band) => ["band", band]);
  const fields = Object.entries({ path, size, stretch: +display.stretch, started: server.state.started });
  return `image?${new URLSearchParams([...fields, ...bands])}`;
}

// A class named by one digit has that digit for its key.
function classKeys() {
  const { classes } = server.state;
  const digits = classes.filter(({ name }) => /^\d$/.test(name));
  const free = CLASS_KEYS.filter((key) => !digits.some(({ name }) => name === key));
  return classes.map((own) => (digits.includes(own) ? own.name : free[own.key - digits.filter(({ key }) => key < own.key).length]));
}

// The queue as it will be once the outbox is empty, so that the next image never waits for the server.
function upcoming() {
  const pathsIn = ({ changes = [], skip = [] }) => [...changes.map(({ path }) => path), ...skip];
  const gone = new Set(server.outbox.flatMap(({ body }) => pathsIn(body)));
  return server.state.queue.filter(({ path }) => !gone.has(path));
}

// Drawing

function render() {
  const { state, outbox, history } = server;
  renderAlert();
  if (!state) return;
  if (undosWanted && !outbox.length) {
    undosWanted--;
    return undo();
  }
  followRenaming();
  renderSaved();
  $("name").textContent = state.name;
  $("doubted-count").textContent = state.doubted || "";
  $("last").textContent = history.at(-1)?.summary ?? "";
  $("undo").disabled = !history.length;
  for (const button of $("views").children) button.setAttribute("aria-current", button.dataset.view === view);

  follow(opened ?? (view === "one" ? upcoming()[0] : null));
  $("one").hidden = !shown;
  $("many").hidden = Boolean(shown) || view === "one";
  $("done").hidden = Boolean(shown) || view !== "one" || outbox.length > 0;
  $("unskip").hidden = !state.skipped;
  $("unskip").textContent = `Bring back the ${state.skipped} that you skipped`;
  if (shown) renderImage();
  else if (view !== "one") renderList();
  renderClasses();
  renderTask();
  renderProgress(state);

  const mayHaveFilled = view !== "one" && !list.items.length && list.fits < state.fits;
  if (!outbox.length && (listIsStale || mayHaveFilled)) loadList();
}

function renderAlert() {
  $("alert-text").textContent = server.problem || warning;
  $("alert").hidden = !$("alert-text").textContent;
  $("restore").hidden = !server.tableIsGone;
  const offer = server.state?.offer;
  $("offer").hidden = !offer || offer.text === dismissed;
  $("offer-text").textContent = offer?.text;
  $("take-offer").textContent = offer?.button;
}

function renderSaved() {
  const { state, outbox, problem } = server;
  let text = `${state.labelled ? "Saved in" : "Labels go to"} ${state.file}`;
  if (outbox.length) text = problem ? `Not saved: ${outbox.length} waiting` : "Saving…";
  else if (server.tableIsGone) text = `${state.file} is gone`;
  else if (problem) text = problem === state.problem ? `Waiting for ${state.file}` : "Not connected";
  $("saved").textContent = text;
  $("saved").className = problem ? "bad" : outbox.length ? "" : "good";
}

// What is on screen stays when a class is renamed or merged, perhaps in another tab, and takes the new name.
function followRenaming() {
  const now = namesNow(knownIds);
  if (view !== "batch" && [...knownIds.keys()].some((name) => now(name) !== name)) listIsStale = true;
  [opened, shown] = [opened, shown].map((item) => item && renamed(item, now));
  list = renamedList(list, now);
  ticked = renamed({ labels: ticked }, now).labels;
  knownIds = new Map(server.state.classes.map(({ name, id }) => [name, id]));
}

const namesNow = (ids) => (name) => server.state.names[ids.get(name)] ?? name;
const renamedList = (old, now) => ({ ...old, name: now(old.name), items: old.items.map((item) => renamed(item, now)) });

function renamed(item, now) {
  const all = (names) => names && [...new Set(names.map(now))];
  const likely = item.likely?.map(([name, share]) => [now(name), share]);
  return { ...item, labels: all(item.labels), guess: all(item.guess), likely };
}

// A guess does not change once it shows, since Enter would then accept what nobody has read.
function follow(item) {
  if (item && item.path === shown?.path) {
    if (!shown.guess) shown = item;
    return;
  }
  shown = item ?? null;
  ticked = shown?.labels ?? [];
  $("value").value = "";
  if (shown && isTyped()) requestAnimationFrame(() => $("value").focus());
  imageSight.reset();
  guessSight.reset();
}

function renderImage() {
  const { multilabel, classes } = server.state;
  const picture = $("picture");
  const mapped = showsMap && Boolean(shown.guess);
  const url = mapped ? `map?${new URLSearchParams({ path: shown.path })}` : imageUrl(shown.path, LARGE);
  if (picture.getAttribute("src") !== url) {
    Object.assign(picture, { src: url, alt: shown.path });
    for (const { path } of upcoming().slice(0, PRELOADED)) new Image().src = imageUrl(path, LARGE);
  }
  const loaded = picture.complete && picture.naturalWidth > 0;
  picture.classList.toggle("loading", !loaded);
  if (loaded) imageSight.start();
  if (loaded && shown.guess) guessSight.start();
  picture.classList.toggle("seen", imageSight.seen());

  $("path").textContent = $("path").title = shown.path;
  const reason = shown.labels ? `Labelled ${inWords(shown.labels)}` : REASONS[shown.chosen_by] ?? "Chosen by you";
  $("why").textContent = classes.length || isTyped() ? reason : "Add your classes, then press one's key";
  $("map").disabled = !shown.guess;
  $("map").ariaPressed = mapped;
  $("skip").firstChild.textContent = opened ? "Back" : "Skip";
  $("accept").hidden = isTyped(); // an estimate is no measurement
  $("accept").disabled = !multilabel && !shown.guess;
  $("accept").ariaDisabled = !(multilabel ? imageSight : guessSight).seen();
  $("accept").firstChild.textContent = multilabel ? `Save ${inWords(ticked)}` : shown.guess ?? "No guess";
  renderBands();
}

function renderBands() {
  const { bands } = server.state;
  const choice = (colour) => {
    const options = Array.from({ length: bands }, (_, band) => element("option", { value: band }, `${colour[0]} ${band + 1}`));
    return element("select", { ariaLabel: `${colour} band` }, element("option", { value: "" }, `${colour[0]} auto`), ...options);
  };
  $("bands").hidden = bands === 1 || bands === 3;
  rebuild($("bands"), bands, () => ["Bands", ...["Red", "Green", "Blue"].map(choice)]);
}

function renderTask() {
  $("asked").textContent = { number: "Value", grade: "Grades" }[server.state.task] ?? "Classes";
  $("typed").hidden = !isTyped() || !shown;
  $("new-class").hidden = $("views").children[1].hidden = isTyped();
  $("new-name").placeholder = `New ${server.state.task ?? "class"} (N)`;
}

function renderClasses() {
  const { classes } = server.state;
  const keys = classKeys();
  const row = (name, place) => element("li", {},
    element("button", { className: "class", onclick: (event) => pick(name, event) },
      element("kbd", {}, keys[place] ?? "·"), element("span", {}, name), element("small")),
    element("button", { className: "edit", title: "Rename", ariaLabel: `Rename ${name}`, onclick: () => askName(name) }, "✎"),
  );
  rebuild($("classes"), [classNames(), keys], () => classNames().map(row));
  $("classes").style.setProperty("--rows", classes.length);
  document.querySelectorAll(".class").forEach((button, place) => {
    const { name, count, recall } = classes[place];
    button.lastChild.textContent = count;
    button.title = recall === null ? name : `${name}: about ${percent(recall)} are found`;
    button.style.setProperty("--likely", percent(new Map(shown?.likely).get(name) ?? 0));
    button.ariaPressed = shown ? ticked.includes(name) : view !== "one" && list.name === name;
    button.ariaDisabled = Boolean(shown) && !imageSight.seen();
  });
}

function renderList() {
  const { items, name, total } = list;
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
  $("more").hidden = items.length >= total;
  $("listed").textContent = `${number(items.length)} of ${number(total)}`;

  $("cards").className = view;
  rebuild($("cards"), [view, items.map(({ path, labels, guess }) => [path, labels, guess]), display], () => {
    cardSights.clear();
    return items.map(card);
  });
  for (const picture of cardPictures()) {
    for (const button of picture.closest("div").querySelectorAll(".choice")) button.ariaDisabled = !cardSights.seen(picture);
  }
  $("confirm").hidden = view !== "batch" || !items.length;
  if (view === "batch") renderBatch();
}

function renderBatch() {
  const settled = cardSights.settled();
  $("confirm").disabled = !settled;
  $("confirm").firstChild.textContent = `Confirm ${settled ? confirmable().length : list.items.length - crossed().length}`;
  document.querySelectorAll(".card").forEach((node, place) => (node.ariaChecked = !leftOut.has(list.items[place].path)));

  // The fewest columns, and so the largest cards, with which the whole batch is in view. Findings need room to be read.
  const grid = $("cards");
  const rem = parseFloat(getComputedStyle(document.documentElement).fontSize);
  const smallest = rem * (server.state.multilabel ? SMALLEST_CAPTIONED_CARD : SMALLEST_CARD);
  const most = Math.max(1, Math.floor((grid.clientWidth + CARD_GAP) / (smallest + CARD_GAP)));
  const layout = [grid.shows, grid.clientWidth, grid.clientHeight].join();
  if (grid.layout === layout) return;
  grid.layout = layout;
  for (let columns = Math.min(3, most); columns <= most; columns++) {
    grid.style.setProperty("--columns", columns);
    if (grid.scrollHeight <= grid.clientHeight) break;
  }
}

// Those of the batch that have been in view, and that the user has not clicked away.
function confirmable(event) {
  const pictures = cardPictures();
  return list.items.filter(({ path }, place) => !leftOut.has(path) && cardSights.seen(pictures[place], event));
}

function card(item) {
  const onclick = ({ detail: clicks }) => {
    if (view !== "batch") opened = item;
    else if (clicks < 2 && !leftOut.delete(item.path)) leftOut.add(item.path);
    render();
  };
  const picture = element("img", { loading: view === "batch" ? "eager" : "lazy", src: imageUrl(item.path, SMALL), alt: item.path });
  cardSights.watch(picture);
  const button = element("button", { className: "card", title: item.path, role: view === "batch" ? "checkbox" : null, onclick }, picture);
  if (view === "labelled" || (view === "batch" && server.state.multilabel)) {
    button.append(element("span", {}, inWords(item.labels ?? item.guess)));
  }
  const choice = (verb, names) => {
    const choose = (event) => (cardSights.seen(picture, event) ? save(item, names) : tooQuick());
    return element("button", { className: "choice", onclick: choose }, `${verb} ${inWords(names)}`);
  };
  const choices = view === "doubted" ? [choice("Keep", item.labels), choice("Change to", item.guess)] : [];
  if (choices.length && isTyped()) choices[1] = element("p", { className: "soft" }, `Predicted: ${number(+(+item.guess).toPrecision(3))}`);
  return element("div", {}, button, ...choices);
}

function warn(text) {
  warning = text;
  clearTimeout(warningTimer);
  if (text) warningTimer = setTimeout(warn, WARNING_MS, "");
  renderAlert();
}

function tooQuick() {
  $("too-quick").hidden = false;
  clearTimeout(hintTimer);
  hintTimer = setTimeout(() => ($("too-quick").hidden = true), HINT_MS);
}

// Actions

async function loadList() {
  listIsStale = false;
  if (view === "one") return;
  const request = ++listRequests;
  const query = new URLSearchParams({ most: list.most, ...(list.name === null ? {} : { class: list.name }) });
  list.fits = undefined;
  const response = await fetch(`list/${view}?${query}`).catch(() => null);
  const found = response?.ok && (await response.json());
  if (request !== listRequests) return;
  if (!found) {
    list.fits = -1; // so that the next poll tries again
    return;
  }
  list = renamedList({ ...list, ...found }, namesNow(new Map(found.ids)));
  render();
}

function show(next, name = null) {
  view = next;
  opened = null;
  list = emptyList(name);
  listIsStale = true;
  listRequests++;
  render();
}

function nextView() {
  const views = VIEWS.filter((each) => each !== "batch" || !isTyped());
  show(views[(views.indexOf(view) + 1) % views.length]);
}

function showMore() {
  list.most += CARDS_AT_ONCE;
  loadList();
}

// While nothing can be saved, one change may wait, and no more are taken on.
const online = (action) => (...values) => (server.problem && server.outbox.length) || action(...values);

const save = online((item, labels) => {
  const change = { path: item.path, labels: idsOf(labels), was: idsOf(item.labels), chosen_by: item.chosen_by };
  opened = null;
  if (view === "doubted") {
    list.items = list.items.filter(({ path }) => path !== item.path);
    list.total--;
  }
  listIsStale = true;
  listRequests++;
  $("too-quick").hidden = true;
  server.send("labels", { changes: [change] }, `${inWords(labels)} ← ${fileName(item)}`);
});

function pick(name, event) {
  if (!shown) {
    if (view !== "one") show(view, view === "labelled" && list.name === name ? null : name);
  } else if (!imageSight.seen(event)) {
    tooQuick();
  } else if (server.state.multilabel) {
    ticked = classNames().filter((each) => ticked.includes(each) !== (each === name));
    render();
  } else {
    save(shown, [name]);
  }
}

function accept(event) {
  if (!shown) return view === "batch" && list.items.length && confirmBatch(event);
  const { multilabel } = server.state;
  if (isTyped()) return $("value").focus();
  if (!multilabel && !shown.guess) return;
  if ((multilabel ? imageSight : guessSight).seen(event)) save(shown, multilabel ? ticked : shown.guess);
  else tooQuick();
}

const confirmBatch = online((event) => {
  if (!cardSights.settled(event)) return tooQuick();
  const changes = confirmable(event).map(({ path, guess }) => ({ path, labels: idsOf(guess), was: null, chosen_by: "grid" }));
  const ask = crossed();
  for (const path of ask) leftOut.delete(path);
  list = emptyList(list.name);
  listIsStale = true;
  server.send("labels", { changes, ask }, `${list.name} ← ${changes.length} images`);
});

// An image that does not load can be skipped unseen.
const skip = online((event) => {
  if (opened) return back();
  if (!shown) return;
  if (imageSight.waiting && !imageSight.seen(event)) return tooQuick();
  server.send("skips", { skip: [shown.path] }, `Skipped ${fileName(shown)}`);
});

// What is still on its way is undone once it has arrived.
const undo = online(() => {
  if (server.outbox.length) return undosWanted++;
  opened = null;
  listIsStale = true;
  if (server.history.length) server.undo();
  else render();
});

function back() {
  if (!opened) return show("one");
  opened = null;
  render();
}

function askName(name) {
  $("old-name").textContent = $("renamed").value = name;
  $("rename").old = knownIds.get(name);
  $("rename").showModal();
  $("renamed").select();
}

function toggleStretch() {
  $("stretch").ariaPressed = display.stretch = !display.stretch;
  render();
}

function toggleMap() {
  showsMap = !showsMap;
  render();
}

function toggleZoom() {
  $("zoom").ariaPressed = $("picture").classList.toggle("zoomed");
}

function moveAmongCards(right, down) {
  const cards = [...document.querySelectorAll(".card")];
  const at = cards.indexOf(document.activeElement);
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
  m: toggleMap,
  z: toggleZoom,
  n: () => $("new-name").focus(),
  v: nextView,
  ArrowLeft: () => moveAmongCards(-1, 0),
  ArrowRight: () => moveAmongCards(1, 0),
  ArrowUp: () => moveAmongCards(0, -1),
  ArrowDown: () => moveAmongCards(0, 1),
}));

function actionOf({ key, code, ctrlKey, metaKey }) {
  const pressed = key.length === 1 ? key.toLowerCase() : key;
  if (ctrlKey || metaKey) return pressed === "z" && undo;
  // The digit row counts as digits also where the layout puts other signs on it.
  const name = classNames()[classKeys().indexOf(code.startsWith("Digit") ? code.at(-1) : pressed)];
  return name === undefined ? COMMANDS.get(pressed) : (event) => pick(name, event);
}

addEventListener("keydown", (event) => {
  const { target, key, altKey, repeat } = event;
  if (!server.state || $("rename").open || altKey) return;
  const isCommand = target.id === "value" && /^([a-z]|Escape)$/i.test(key); // a number has no letters
  if (target.matches("input, select") && !isCommand) return key === "Escape" && target.blur();
  // A held key must not label a run of images, also not by pressing a button again and again.
  if (key === "Enter" && target.matches("button:not([role=checkbox])")) return repeat && event.preventDefault();
  const action = actionOf(event);
  if (!action) return;
  event.preventDefault();
  if (!repeat || key.startsWith("Arrow")) action(event);
});

// After a click, Enter should still accept, and not press the same button again.
addEventListener("click", ({ target, detail }) => detail && target.closest("button")?.blur());
addEventListener("resize", render);
document.addEventListener("visibilitychange", render);

// The box keeps the focus, or the letters of the next name would act as keys.
$("new-class").onsubmit = (event) => {
  event.preventDefault();
  $("new-name").focus();
  const name = $("new-name").value.trim();
  if (!name) return;
  $("new-name").value = "";
  server.send("classes", { add: [name] }, `Added ${name}`);
};
$("typed").onsubmit = (event) => {
  event.preventDefault();
  const text = $("value").value.trim();
  if (!text || !shown) return;
  if (imageSight.seen(event)) save(shown, [text]);
  else tooQuick();
};
$("rename").onsubmit = online(() => {
  const old = $("old-name").textContent;
  const name = $("renamed").value.trim();
  if (name && name !== old) server.send("rename", { old: $("rename").old, name }, `Renamed ${old} to ${name}`);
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
$("picture").onload = render;
$("picture").onerror = () => {
  if ($("map").ariaPressed === "true") return toggleMap();
  $("picture").classList.add("loading");
  $("picture").removeAttribute("src"); // so that the next poll tries again
  $("why").textContent = "This image cannot be shown. Skip it.";
};
$("stage").onpointermove = ({ clientX, clientY }) => {
  const { left, top } = $("stage").getBoundingClientRect();
  $("picture").style.transformOrigin = `${clientX - left}px ${clientY - top}px`;
};
$("views").onclick = ({ target }) => target.closest("button") && show(target.closest("button").dataset.view);
$("cancel").onclick = () => $("rename").close();
$("unskip").onclick = () => server.send("skips", { restore: "all" });
$("restore").onclick = () => server.restoreTable();
$("take-offer").onclick = () => server.send(server.state.offer.action, server.state.offer.body, server.state.offer.button);
$("dismiss").onclick = () => {
  dismissed = server.state.offer.text;
  render();
};
$("write").onclick = online(() => server.send("write", {}));
$("finetune").onclick = online(() => server.send("finetune", {}));
$("picture").onclick = $("zoom").onclick = toggleZoom;
$("accept").onclick = $("confirm").onclick = accept;
$("show-more").onclick = showMore;
$("stretch").onclick = toggleStretch;
$("map").onclick = toggleMap;
$("skip").onclick = skip;
$("undo").onclick = undo;

await server.sync();
if (server.state && !server.state.classes.length && !isTyped()) $("new-name").focus();
