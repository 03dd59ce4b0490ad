// From an image file to a label, with a classifier that augwise exported.
//
//     npm install
//     ORT_DISABLE_TELEMETRY=1 node classify.mjs classifier.onnx photograph.jpg
//
// Without that variable, ONNX Runtime sends usage data to Microsoft.

import { readFile } from "node:fs/promises";
import ort from "onnxruntime-node";
import sharp from "sharp";

const [model, file] = process.argv.slice(2);
const session = await ort.InferenceSession.create(model);
// ONNX Runtime's JavaScript cannot read a model's metadata, but the test vectors repeat it.
const about = JSON.parse(await readFile(model.replace(/\.onnx$/i, ".vectors/vectors.json"), "utf8"));

// sharp applies an ICC colour profile by itself, but the EXIF orientation only when it is asked to.
const { data, info } = await sharp(file)
  .autoOrient()
  .flatten({ background: "white" })
  .toColourspace(about.channel_order === "gray" ? "b-w" : "srgb")
  .raw()
  .toBuffer({ resolveWithObject: true });
if (about.channel_order === "BGR") {
  for (let red = 0; red < data.length; red += 3) [data[red], data[red + 2]] = [data[red + 2], data[red]];
}

const pixels = new ort.Tensor("uint8", data, [1, info.height, info.width, info.channels]);
const { label, probabilities, unfamiliar } = await session.run({ pixels });
const answer = {
  label: about.classes[Number(label.data[0])],
  probabilities: Array.from(probabilities.data),
  unfamiliar: Boolean(unfamiliar.data[0]),
};
console.log(JSON.stringify(answer));
