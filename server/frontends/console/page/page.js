// The console's page. It polls `ui/state` once a second, shows the models and their rates, and lets
// the user send a request to a model.
//
// Whatever comes from the server is put in the page as text, and never as markup.

const REFRESH_INTERVAL_MS = 1000;
const STATE_TIMEOUT_MS = 10_000;
/** A plot has this many points, one for each refresh. It is also the width of a plot's `viewBox`. */
const PLOT_POINTS = 120;
const PLOT_HEIGHT = 40;
const MAX_SUGGESTED_ELEMENTS = 1 << 20;
const MAX_ANSWER_LENGTH = 100_000;

const byId = (id) => document.getElementById(id);
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const sum = (items, read) => items.reduce((total, item) => total + (read(item) ?? 0), 0);
const unique = (items) => [...new Set(items)];

/**
 * The latest snapshots of the server, oldest first. Each is `{ timeMs, models }`, where `models` maps
 * "NAME/VERSION" to the statistics of a loaded model.
 */
const snapshots = [];
/** The controller that aborts the user's request, or null if no request is running. */
let runningRequest = null;

/**
 * The function that computes a point of each plot. It gets the `models` in scope, the `seconds` since
 * the previous snapshot, and `increase`, which returns how much a counter has grown in that time.
 */
const PLOTS = {
  "Requests a second": ({ increase, seconds }) => increase((model) => model.succeeded) / seconds,
  "Mean latency, ms": ({ increase }) =>
    increase((model) => model.nanos) / increase((model) => model.succeeded) / 1e6,
  "Requests in the queue": ({ models }) => sum(models, (model) => model.waiting),
  "Failures a second": ({ increase, seconds }) => increase((model) => model.failed) / seconds,
  "Tokens a second": ({ increase, seconds }) =>
    increase((model) => model.metrics.despina_llm_generated_tokens_total) / seconds,
  "KV memory in use, %": ({ models }) =>
    100 * Math.max(0, ...models.map((model) => model.metrics.despina_llm_kv_cache_usage_ratio ?? 0)),
};

/** Sends a GET, or a POST if there is a body. A failure is thrown with the server's message and status. */
async function callServer(path, { body, signal } = {}) {
  const headers = { "content-type": "application/json" };
  const key = sessionStorage.getItem("key");
  if (key) headers.authorization = `Bearer ${key}`;
  const method = body === undefined ? "GET" : "POST";
  const response = await fetch(path, { method, headers, body, signal });
  if (response.ok) return response;

  // An error is an object on OpenAI's routes, and a string on the others.
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? error ?? `the server answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** Sets an element's text only if it has changed, so that the user's selection outlasts a refresh. */
function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

/** Sets the rows of a table's body. A row is a list of cells, each `{ text, className }`. */
function setRows(tableBody, rows) {
  while (tableBody.rows.length > rows.length) tableBody.deleteRow(-1);
  for (const [rowIndex, cells] of rows.entries()) {
    const row = tableBody.rows[rowIndex] ?? tableBody.insertRow();
    for (const [column, { text, className }] of cells.entries()) {
      const cell = row.cells[column] ?? row.insertCell();
      setText(cell, text ?? "");
      cell.className = className ?? "";
    }
  }
}

/** Sets a menu's options, each `{ text, value }`. The user's choice is kept if it is still among them. */
function setOptions(select, options) {
  const valuesOf = (list) => JSON.stringify([...list].map((option) => option.value));
  if (valuesOf(select.options) === valuesOf(options)) return;
  const chosen = select.value;
  select.replaceChildren(...options.map(({ text, value }) => new Option(text, value, false, value === chosen)));
  if (select.value !== chosen) select.dispatchEvent(new Event("change"));
}

/** Fetches the server's state and shows it, or else shows why that failed. */
async function refresh() {
  let problem;
  let needsKey = false;
  try {
    const response = await callServer("ui/state", { signal: AbortSignal.timeout(STATE_TIMEOUT_MS) });
    const state = await response.json();
    document.querySelector("main").hidden = false;
    showState(state);
    problem = state.problems.join("; ");
  } catch (error) {
    needsKey = error.status === 401;
    if (needsKey) problem = sessionStorage.getItem("key") ? "That key is wrong." : "";
    else problem = error.status ? error.message : `The server does not answer: ${error.message}`;
  }
  if (needsKey) document.querySelector("main").hidden = true;
  byId("sign-in").hidden = !needsKey;
  byId("change-key").hidden = needsKey || !sessionStorage.getItem("key");
  byId("problem").hidden = !problem;
  setText(byId("problem"), problem);
}

function showState(state) {
  const mebibytes = (bytes) => `${threeDigits.format(bytes / 2 ** 20)} MiB`;
  // Only a server that loads models on demand has a budget for their memory.
  const loadsOnDemand = state.budget !== null;
  setText(byId("about"), `${state.name} ${state.version}`);
  setText(byId("memory"), mebibytes(state.memory) + (loadsOnDemand ? ` of ${mebibytes(state.budget)}` : ""));
  setRows(byId("models"), state.models.map(modelRow));

  byId("cluster").hidden = !state.members;
  const members = (state.members ?? []).toSorted((a, b) => a.name.localeCompare(b.name));
  setRows(byId("members"), members.map(memberRow));

  const loaded = state.models.filter((model) => model.served);
  addSnapshot(loaded);
  const optionsFor = (models) => unique(models.map((model) => model.name)).map((name) => ({ text: name, value: name }));
  setOptions(byId("scope"), [{ text: "All models", value: "" }, ...optionsFor(loaded)]);
  if (loadsOnDemand) {
    // Choosing a model reads its metadata, which would load it, so none is chosen at first.
    setOptions(byId("target"), [{ text: "Choose a model", value: "" }, ...optionsFor(state.models)]);
  } else {
    setOptions(byId("target"), optionsFor(loaded));
  }
  drawPlots();
}

function modelRow({ name, version, state, reason, served }) {
  let stateClass = "";
  if (state === "READY") stateClass = "good";
  if (state === "UNAVAILABLE" && reason !== "unloaded") stateClass = "bad";
  const countCell = (count) => ({ text: count?.toLocaleString("en"), className: "number" });
  return [
    { text: name },
    { text: version },
    { text: state ?? "NOT LOADED", className: stateClass },
    { text: reason || served?.engine, className: "wide" },
    countCell(served?.succeeded),
    countCell(served?.failed),
    countCell(served?.waiting),
  ];
}

function memberRow({ name, role, address, models }) {
  const modelNames = unique(models.map(([modelName]) => modelName));
  return [{ text: name }, { text: role }, { text: address }, { text: modelNames.join(", "), className: "wide" }];
}

function addSnapshot(loadedModels) {
  const models = new Map();
  for (const { name, version, served } of loadedModels) {
    models.set(`${name}/${version}`, { name, ...served });
  }
  snapshots.push({ timeMs: performance.now(), models });
  // Each point is computed from two snapshots, so one more is kept than there are points.
  if (snapshots.length > PLOT_POINTS + 1) snapshots.shift();
}

/** Returns what the functions in `PLOTS` take, for the time between two snapshots. */
function intervalBetween(earlier, later) {
  const scope = byId("scope").value;
  const entries = [...later.models].filter(([, model]) => scope === "" || model.name === scope);
  const increase = (readCounter) => sum(entries, ([key, model]) => {
    const earlierModel = earlier.models.get(key);
    const before = (earlierModel && readCounter(earlierModel)) ?? 0;
    const now = readCounter(model) ?? 0;
    // A model that has been loaded again counts from zero.
    return now < before ? now : now - before;
  });
  const seconds = (later.timeMs - earlier.timeMs) / 1000;
  return { models: entries.map(([, model]) => model), increase, seconds };
}

function drawPlots() {
  const intervals = snapshots.slice(1).map((later, index) => intervalBetween(snapshots[index], later));
  for (const [index, computePoint] of Object.values(PLOTS).entries()) {
    // The mean of no requests is NaN, which is drawn as zero.
    const values = intervals.map((interval) => computePoint(interval) || 0);
    drawPlot(byId("plots").children[index], values);
  }
}

/** Draws values so that the latest is at the right edge, and the highest is near the top. */
function drawPlot(figure, values) {
  const peak = Math.max(0, ...values);
  const left = PLOT_POINTS + 1 - values.length;
  // The margins keep the line's whole width inside the plot.
  const yOf = (value) => PLOT_HEIGHT - 0.5 - ((PLOT_HEIGHT - 2) * value) / (peak || 1);
  const line = values.map((value, index) => `${left + index},${yOf(value)}`).join(" ");
  const area = `${left},${PLOT_HEIGHT} ${line} ${PLOT_POINTS},${PLOT_HEIGHT}`;
  figure.querySelector("polyline").setAttribute("points", line);
  figure.querySelector("polygon").setAttribute("points", area);
  setText(figure.querySelector("strong"), threeDigits.format(values.at(-1) ?? 0));
  setText(figure.querySelector("small"), `Peak ${threeDigits.format(peak)}`);
}

const chosenModelPath = () => `v2/models/${encodeURIComponent(byId("target").value)}`;

/** Fills the request box with a request that the chosen model would accept. */
async function suggestRequest({ chooseKind }) {
  const name = byId("target").value;
  if (!name) return;
  try {
    const response = await callServer(chosenModelPath());
    const { inputs } = await response.json();
    // The user may have chosen another model meanwhile.
    if (name !== byId("target").value) return;

    const textInput = inputs.find((input) => input.name === "text_input");
    const canStream = inputs.some((input) => input.name === "stream");
    if (chooseKind) byId("kind").value = textInput && canStream ? "Chat" : "Tensors";
    // A model that takes text needs none of its other inputs.
    const tensors = (textInput ? [textInput] : inputs).map(exampleTensor);
    const isChat = byId("kind").value === "Chat";
    byId("request").value = isChat ? "" : `{"inputs": [\n  ${tensors.join(",\n  ")}\n]}`;
    byId("request").placeholder = "A message";
  } catch (error) {
    setText(byId("answer"), error.message);
  }
}

/** Returns the JSON of a tensor that fits an input. A dimension of any size gets the size 1. */
function exampleTensor({ name, datatype, shape: declaredShape }) {
  const shape = declaredShape.map((size) => (size < 0 ? 1 : size));
  const elementCount = shape.reduce((product, size) => product * size, 1);
  const element = { BYTES: "Hello", BOOL: false }[datatype] ?? 1;
  const data = Array(Math.min(elementCount, MAX_SUGGESTED_ELEMENTS)).fill(element);
  return JSON.stringify({ name, datatype, shape, data });
}

/** Sends the request box as a chat message, and shows the answer as it is generated. */
async function sendChat(signal) {
  const messages = [{ role: "user", content: byId("request").value }];
  const body = JSON.stringify({ model: byId("target").value, messages, stream: true });
  const response = await callServer("v1/chat/completions", { body, signal });
  for await (const { error, choices } of serverSentObjects(response)) {
    if (error) throw new Error(error.message);
    const delta = choices[0]?.delta;
    byId("answer").append(delta?.reasoning_content ?? "", delta?.content ?? "");
  }
}

/** Yields the JSON object in each server-sent event of a response. */
async function* serverSentObjects(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedEvent = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done) return;
    const events = (unfinishedEvent + value).split("\n\n");
    unfinishedEvent = events.pop();
    for (const event of events) {
      if (event.startsWith("data: {")) yield JSON.parse(event.slice("data: ".length));
    }
  }
}

/** Sends the request box as a v2 inference request, and shows the response. */
async function sendTensors(signal) {
  const response = await callServer(`${chosenModelPath()}/infer`, { body: byId("request").value, signal });
  // The response is not parsed, since a tensor may hold NaN, which is not JSON.
  const text = await response.text();
  setText(byId("answer"), text.length > MAX_ANSWER_LENGTH ? `${text.slice(0, MAX_ANSWER_LENGTH)}…` : text);
}

/** Sends the user's request. While that runs, the same button stops it. */
async function sendOrStop() {
  if (runningRequest) return runningRequest.abort();
  const began = performance.now();
  runningRequest = new AbortController();
  byId("answer").className = "";
  setText(byId("answer"), "");
  setText(byId("timing"), "");
  setText(byId("send"), "Stop");
  try {
    const send = byId("kind").value === "Chat" ? sendChat : sendTensors;
    await send(runningRequest.signal);
  } catch (error) {
    if (error.name !== "AbortError") {
      byId("answer").className = "bad";
      byId("answer").append(error.message);
    }
  }
  runningRequest = null;
  setText(byId("send"), "Send");
  setText(byId("timing"), `${threeDigits.format(performance.now() - began)} ms`);
}

byId("try").addEventListener("submit", (event) => {
  event.preventDefault();
  sendOrStop();
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header can hold only some characters, and no valid key has any of the others.
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^!-~]/g, "?"));
  byId("key").value = "";
  refresh();
});
byId("change-key").addEventListener("click", () => {
  sessionStorage.removeItem("key");
  refresh();
});
byId("scope").addEventListener("change", drawPlots);
byId("target").addEventListener("change", () => suggestRequest({ chooseKind: true }));
byId("kind").addEventListener("change", () => suggestRequest({ chooseKind: false }));

for (const title of Object.keys(PLOTS)) {
  byId("plots").append(byId("plot").content.cloneNode(true));
  setText(byId("plots").lastElementChild.querySelector("span"), title);
}
for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_INTERVAL_MS));
}
