// The panel that says how far the labelling is, and what goes on in the background.
import { $, number, paragraphs, percent } from "./elements.js";

export function renderProgress(state) {
  $("count").textContent = number(state.labelled);
  $("total").textContent = `of ${number(state.images)} labelled`;
  $("expected").hidden = !state.expected;
  $("figure").textContent = state.task ? "expected error" : "expected accuracy";
  $("meter").hidden = Boolean(state.task);
  if (state.expected) (state.task ? renderError : renderExpected)(state);
  paragraphs($("warnings"), state.notes);
  renderBackground(state);
}

const rounded = (amount) => amount.toLocaleString("en", { maximumSignificantDigits: 2 });
const inUnits = ({ error, scale }) => `${rounded(error)} ${scale.unit || (scale.grades ? "grades" : "")}`.trim();

function renderError({ expected }) {
  $("accuracy").textContent = inUnits(expected);
  paragraphs($("interval"), [
    `${rounded(expected.low)} to ${rounded(expected.high)}, on average over images like these.`,
    "That is of a quick draft. The written classifier has a figure of its own.",
  ]);
}

function renderExpected({ expected, covered, coverable, labelled, images, in_batches: inBatches, whole_folder: whole }) {
  const { accuracy, low, high } = expected;
  $("accuracy").textContent = percent(accuracy);
  Object.assign($("meter").firstChild.style, { left: percent(low), width: percent(high - low) });
  $("meter").lastChild.style.left = percent(accuracy);

  let which = `the ${number(images - labelled)} unlabelled images`;
  if (labelled === images) which = "new images like these";
  else if (covered < coverable) which = `the rest, judged from the ${number(covered)} images that the model has seen so far`;
  paragraphs($("interval"), [
    `${percent(low)} to ${percent(high)}, on ${which}.`,
    "That is of a quick draft. The written classifier has a figure of its own.",
    labelled < images && `With your labels, ${percent(whole)} of the whole folder.`,
    labelled < images && inBatches > 0 && "Batches take the easy images, so the figure for the rest can fall.",
  ]);
}

function renderBackground({ background, task, coverable, covered, labelled, problem, unfitted }) {
  const { embedded, model, doing, failures, writing, written, classifier, can_write: canWrite } = background;
  $("embedding").hidden = embedded >= coverable;
  $("embedded").textContent = `The model has seen ${number(embedded)} of ${number(coverable)} images.`;
  Object.assign($("embedded-bar"), { max: coverable, value: embedded });
  paragraphs($("model"), [model, !writing && doing]);
  paragraphs($("failures"), failures);

  let obstacle = "";
  if (problem) obstacle = "Writing waits until the table can be read.";
  else if (!labelled) obstacle = "To write, label some images first.";
  else if (!covered) obstacle = unfitted;
  $("write").hidden = !canWrite;
  $("write").disabled = writing || Boolean(obstacle);
  const work = background.finetuning ? "Fine-tuning…" : "Writing…";
  $("write").textContent = writing ? work : "Write predictions and ONNX file";
  $("last-step").hidden = !background.can_finetune || writing || Boolean(obstacle);
  paragraphs($("obstacle"), [canWrite && (writing ? doing : obstacle)]);
  const expected = classifier?.expected;
  paragraphs($("written"), classifier && !writing ? [
    `Wrote ${written.join(", ")}`,
    written.some((file) => file.endsWith(".onnx")) && "The ONNX file needs nothing else.",
    `For predict, that classifier's model is '${classifier.model}'.`,
    classifier.finetuning,
    expected && task && `Expect it to be off by ${inUnits(expected)} on average.`,
    expected && !task && `Expect it to get ${percent(expected.accuracy)} right (${percent(expected.low)} to ${percent(expected.high)}).`,
  ] : []);
}
