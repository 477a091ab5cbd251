// Runs any policy that `rllib-ext export` wrote, from the JSON that lies beside it.
// It imports nothing: pass it onnxruntime-node, or onnxruntime-web in a browser.

const ARRAYS = {
  float16: Float16Array, float32: Float32Array, float64: Float64Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
const NOISE = {
  greedy: { uniform: () => -1, normal: () => 0 },
  sampled: {
    uniform: () => Math.floor(Math.random() * 2 ** 24) / 2 ** 24, // Below 1 in float32 too.
    normal: () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random()),
  },
};

export class Policy {
  /** `model` is the ONNX file's path, URL or bytes, and `schema` is its parsed JSON. */
  static async load(ort, model, schema) {
    if (schema.format !== "onnx" || schema.format_version !== 2) {
      const found = JSON.stringify({ format: schema.format, format_version: schema.format_version });
      throw new Error(`Expected format "onnx" and format_version 2, not ${found}.`);
    }
    const session = await ort.InferenceSession.create(model);
    return Object.assign(new Policy(), { ort, schema, session, memories: new Map() });
  }

  /**
   * From an object of observations by agent, to one of actions by agent, in one run of the model.
   * `rewards` (each agent's last) and `forbidden` (a boolean for each logit) are by agent too.
   */
  async act(observations, { greedy = false, rewards = {}, forbidden = {} } = {}) {
    const { schema, memories } = this, agents = Object.keys(observations);
    const mode = greedy ? "greedy" : "sampled";
    if (!agents.length) return {};
    if (Object.keys(forbidden).length && !schema.inputs.forbidden) {
      throw new Error("The model takes no mask. Export it with --mask-input.");
    }
    const columns = {}; // By input, the numbers of all agents, end to end.
    const add = (name, value, starts) => {
      const shape = schema.inputs[name]?.shape, numbers = flat(value), column = (columns[name] ??= []);
      if (shape && (numbers.length !== size(shape) || numbers.some(Number.isNaN))) {
        throw new Error(`${name} needs ${size(shape)} number(s), not ${JSON.stringify(value)}.`);
      }
      numbers.forEach((number, index) => column.push(number - (starts?.[index] ?? 0)));
    };
    const zeros = (name) => Array(size(schema.inputs[name].shape)).fill(0);
    for (const agent of agents) {
      const memory = memories.get(agent);
      pack(schema.observation, observations[agent], add);
      if (schema.history) pack(schema.history, memory?.past ?? [], add);
      for (const name in schema.memory) add(name, memory?.[name] ?? zeros(name));
      if (schema.inputs.prev_reward) add("prev_reward", memory ? rewards[agent] : 0);
      if (schema.inputs.forbidden) add("forbidden", forbidden[agent] ?? zeros("forbidden"));
      if (schema.inputs.agent) add("agent", placeIn(schema.agents, agent));
    }
    for (const [name, { kind, lengths }] of Object.entries(schema.noise)) {
      const rows = lengths ? (columns[lengths] ?? []).reduce((a, b) => a + b, 0) : agents.length;
      columns[name] = Array.from({ length: rows * zeros(name).length }, NOISE[mode][kind]);
    }

    const feeds = {};
    for (const [name, { dtype, shape }] of Object.entries(schema.inputs)) {
      const numbers = columns[name] ?? [];
      const convert = dtype.endsWith("int64") ? BigInt : Number;
      const dims = [numbers.length / (size(shape) || 1), ...shape];
      feeds[name] = new this.ort.Tensor(dtype, ARRAYS[dtype].from(numbers, convert), dims);
      // onnxruntime-node reads a float16 only as its bits.
      if (dtype === "float16") feeds[name].cpuData = new Uint16Array(feeds[name].data.buffer);
    }
    const outputs = (this.outputs = await this.session.run(feeds));

    const used = {}; // By tensor, how many of its numbers have been read.
    const take = (name, count, data = outputs[name].data) =>
      Array.from(data.slice(used[name] ?? 0, (used[name] = (used[name] ?? 0) + count)), Number);
    const actions = {};
    for (const agent of agents) {
      const memory = {};
      for (const name in schema.memory) memory[name] = take(schema.memory[name][mode], zeros(name).length);
      if (schema.history) {
        const past = [structuredClone(observations[agent]), ...(memories.get(agent)?.past ?? [])];
        memory.past = past.slice(0, schema.history.max_length);
      }
      memories.set(agent, memory);
      actions[agent] = unpack(schema.action, "", {
        array: (node) => take(node[mode], size(node.shape)),
        length: (node, path) => take(path, 1, columns[node.lengths])[0],
      });
    }
    return actions;
  }

  /** Call this when an agent's episode ends. */
  forget(agent) {
    this.memories.delete(String(agent));
  }
}

/** Appends one value to the columns that `node` names. */
function pack(node, value, add) {
  if (node.kind === "array") return add(node.input, value, node.starts);
  if (node.kind === "one_of") {
    return node.options.forEach((option, index) => pack(option, index === value[0] ? [value[1]] : [], add));
  }
  if (node.fields) {
    for (const [key, field] of Object.entries(node.fields)) {
      if (!field.gathers?.length && value?.[key] === undefined) throw new Error(`The field ${key} is missing.`);
      pack(field, field.gathers?.length ? value : value[key], add);
    }
    return;
  }
  let rows = node.stacked ? unstack(node.row, value) : [...(value ?? [])];
  if (node.kind === "text") rows = rows.map((letter) => placeIn([...node.alphabet], letter));
  if (node.kind === "table") {
    const mark = (row, number) => (node.mask ? value[node.mask][number] : row.at?.(node.presence_column));
    const hasMarks = node.mask || node.presence_column !== null;
    const numbers = [...rows.keys()].filter((number) => !hasMarks || Number(mark(rows[number], number)));
    numbers.forEach((number) => add(node.numbers, number));
    rows = numbers.map((number) => rows[number]);
  }
  if (node.lengths) add(node.lengths, rows.length);
  for (const row of rows) pack(node.row, row, add);
}

/** Builds one agent's action. Two lists may share their lengths, so each reads them by its `path`. */
function unpack(node, path, next) {
  if (node.kind === "array") return nest(next.array(node), node.shape);
  if (node.fields) return mapFields(node, (field, key) => unpack(field, `${path}/${key}`, next));
  const rows = Array.from({ length: next.length(node, path) }, () => unpack(node.row, `${path}/`, next));
  return node.stacked ? stack(node.row, rows) : rows;
}

// A stacked list of records is one record of lists.
function stack(node, rows) {
  return node.fields ? mapFields(node, (field, key) => stack(field, rows.map((row) => row[key]))) : rows;
}

function unstack(node, value) {
  if (!node.fields) return [...value];
  const lists = Object.entries(node.fields).flatMap(([key, field]) =>
    field.gathers?.length ? field.gathers.map((own) => [own, value[own]]) : [[key, unstack(field, value[key])]]);
  const row = (_, index) => Object.fromEntries(lists.map(([key, list]) => [key, list[index]]));
  return Array.from(lists[0]?.[1] ?? [], row);
}

function mapFields(node, make) {
  const entries = Object.entries(node.fields).map(([key, field]) => [key, make(field, key)]);
  return node.kind === "tuple" ? entries.map(([, value]) => value) : Object.fromEntries(entries);
}

function nest(numbers, [length, ...rest]) {
  const part = (_, index) => nest(numbers.slice(index * size(rest), (index + 1) * size(rest)), rest);
  return length === undefined ? numbers[0] : Array.from({ length }, part);
}

function placeIn(known, item) {
  if (!known.includes(item)) throw new Error(`${item} is none of ${known}.`);
  return known.indexOf(item);
}

const size = (shape) => shape.reduce((a, b) => a * b, 1);
const flat = (value) => (value && typeof value === "object" ? Array.from(value).flatMap(flat) : [Number(value ?? NaN)]);
