// node check.mjs policy.onnx: plays the sample cases of an export, and compares the actions.

import { readFile } from "node:fs/promises";
import { Policy } from "./policy.mjs";

process.env.ORT_DISABLE_TELEMETRY ??= "1"; // onnxruntime reads this as it loads.
const ort = await import("onnxruntime-node");

const path = process.argv[2] ?? "policy.onnx";
const schema = JSON.parse(await readFile(`${path}.json`, "utf8"));
const policy = await Policy.load(ort, path, schema);

function isClose(found, expected) {
  if (typeof expected !== "object") return Math.abs(found - expected) <= 2e-3 * (1 + Math.abs(expected));
  const keys = Object.keys(expected);
  return Object.keys(found).length === keys.length && keys.every((key) => isClose(found[key], expected[key]));
}

for (const [index, sample] of schema.cases.entries()) {
  const agent = sample.agent ?? "ann", scores = sample.logits ? "logits" : "summary";
  const options = { greedy: true, rewards: { [agent]: sample.prev_reward } };
  const action = (await policy.act({ [agent]: sample.observation }, options))[agent];
  if (!isClose(action, sample.action) || !isClose(policy.outputs[scores].data, sample[scores])) {
    throw new Error(`Case ${index} differs. Its action is ${JSON.stringify(action)}.`);
  }
}
console.log(`All ${schema.cases.length} cases agree.`);
