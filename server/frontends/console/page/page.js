// Whatever comes from the server is put in the page as text, and never as markup.

const POINTS = 120;
const $ = (id) => document.getElementById(id);
const figures = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const sum = (models, read) => models.reduce((total, model) => total + (read(model) ?? 0), 0);
const metric = (name) => (model) => model.metrics[`despina_llm_${name}`];

/** Readings, oldest first: `{ at, models }`, with the served models by name and version. */
const readings = [];
let attempt = null;

// Each takes the served models, and a function that gives the growth of a total since the last reading.
const PLOTS = {
  "Requests a second": (_, grown, seconds) => grown((it) => it.succeeded) / seconds,
  "Mean latency, ms": (_, grown) => grown((it) => it.nanos) / grown((it) => it.succeeded) / 1e6,
  "Requests in the queue": (models) => sum(models, (it) => it.waiting),
  "Failures a second": (_, grown, seconds) => grown((it) => it.failed) / seconds,
  "Tokens a second": (_, grown, seconds) => grown(metric("generated_tokens_total")) / seconds,
  "KV memory in use, %": (models) => 100 * Math.max(0, ...models.map((it) => metric("kv_cache_usage_ratio")(it) ?? 0)),
};

async function call(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, {
    method: body === undefined ? "GET" : "POST",
    headers: { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) },
    body,
    signal,
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? error ?? `the server answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** Touches only what has changed, so that a selection outlasts a refresh. */
function write(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

/** A row is a list of cells, each a text and its class. */
function fill(body, rows) {
  while (body.rows.length > rows.length) body.deleteRow(-1);
  rows.forEach((cells, at) => {
    const row = body.rows[at] ?? body.insertRow();
    cells.forEach(([text, kind], column) => {
      const cell = row.cells[column] ?? row.insertCell();
      write(cell, text ?? "");
      cell.className = kind ?? "";
    });
  });
}

/** Choices are pairs of a text and a value. */
function offer(select, choices) {
  const chosen = select.value;
  if (JSON.stringify([...select.options].map((it) => it.value)) === JSON.stringify(choices.map((it) => it[1]))) return;
  select.replaceChildren(...choices.map(([text, value]) => new Option(text, value, false, value === chosen)));
  if (select.value !== chosen) select.dispatchEvent(new Event("change"));
}

function show(state) {
  const size = (bytes) => `${figures.format(bytes / 2 ** 20)} MiB`;
  write($("about"), `${state.name} ${state.version}`);
  write($("memory"), size(state.memory) + (state.budget === null ? "" : ` of ${size(state.budget)}`));
  fill($("models"), state.models.map(({ name, version, state, reason, served }) => {
    const isBroken = state === "UNAVAILABLE" && reason !== "unloaded";
    return [
      [name],
      [version],
      [state ?? "NOT LOADED", state === "READY" ? "good" : isBroken ? "bad" : ""],
      [reason || served?.engine, "wide"],
      ...["succeeded", "failed", "waiting"].map((count) => [served?.[count].toLocaleString("en"), "number"]),
    ];
  }));

  $("cluster").hidden = !state.members;
  const members = (state.members ?? []).toSorted((a, b) => a.name.localeCompare(b.name));
  fill($("members"), members.map(({ name, role, address, models }) =>
    [[name], [role], [address], [[...new Set(models.map((it) => it[0]))].join(", "), "wide"]]));

  const served = state.models.filter((it) => it.served);
  const choices = (models) => [...new Set(models.map((it) => it.name))].map((name) => [name, name]);
  const models = new Map(served.map((it) => [`${it.name}/${it.version}`, { name: it.name, ...it.served }]));
  readings.push({ at: performance.now(), models });
  readings.splice(0, readings.length - POINTS - 1);
  offer($("scope"), [["All models", ""], ...choices(served)]);
  // Where models load on demand, looking at one would load it, so none is chosen at first.
  offer($("target"), state.budget === null ? choices(served) : [["Choose a model", ""], ...choices(state.models)]);
  plot();
}

function plot() {
  Object.values(PLOTS).forEach((measure, at) => {
    const values = readings.slice(1).map((now, before) => {
      const earlier = readings[before];
      const entries = [...now.models].filter(([, it]) => ["", it.name].includes($("scope").value));
      // A model that has been loaded again counts from nothing.
      const grown = (read) => sum(entries, ([key, it]) => {
        const [was, is] = [earlier.models.get(key), it].map((model) => (model && read(model)) ?? 0);
        return is < was ? is : is - was;
      });
      return measure(entries.map((it) => it[1]), grown, (now.at - earlier.at) / 1000) || 0;
    });
    const [figure, top, left] = [$("plots").children[at], Math.max(0, ...values), POINTS + 1 - values.length];
    const points = values.map((value, x) => `${left + x},${39.5 - (38 * value) / (top || 1)}`).join(" ");
    figure.querySelector("polyline").setAttribute("points", points);
    figure.querySelector("polygon").setAttribute("points", `${left},40 ${points} ${POINTS},40`);
    write(figure.querySelector("strong"), figures.format(values.at(-1) ?? 0));
    write(figure.querySelector("small"), `Peak ${figures.format(top)}`);
  });
}

async function refresh() {
  let problem, isLocked = false;
  try {
    const state = await (await call("ui/state", undefined, AbortSignal.timeout(10_000))).json();
    document.querySelector("main").hidden = false;
    show(state);
    problem = state.problems.join("; ");
  } catch (error) {
    isLocked = error.status === 401;
    if (isLocked) problem = sessionStorage.getItem("key") ? "That key is wrong." : "";
    else problem = error.status ? error.message : `The server does not answer: ${error.message}`;
  }
  if (isLocked) document.querySelector("main").hidden = true;
  $("sign-in").hidden = !isLocked;
  $("change-key").hidden = isLocked || !sessionStorage.getItem("key");
  $("problem").hidden = !problem;
  write($("problem"), problem);
}

const modelPath = () => `v2/models/${encodeURIComponent($("target").value)}`;

/** Puts a request in the box that the model would take. */
async function suggest(mayChooseKind) {
  const name = $("target").value;
  if (!name) return;
  try {
    const { inputs } = await (await call(modelPath())).json();
    const has = (input) => inputs.some((it) => it.name === input);
    if (name !== $("target").value) return;
    if (mayChooseKind) $("kind").value = has("text_input") && has("stream") ? "Chat" : "Tensors";
    const tensors = inputs.filter((it) => !has("text_input") || it.name === "text_input").map((it) => {
      const shape = it.shape.map((size) => (size < 0 ? 1 : size));
      const count = Math.min(shape.reduce((a, b) => a * b, 1), 1 << 20);
      const data = Array(count).fill({ BYTES: "Hello", BOOL: false }[it.datatype] ?? 1);
      return JSON.stringify({ name: it.name, datatype: it.datatype, shape, data });
    });
    $("request").value = $("kind").value === "Chat" ? "" : `{"inputs": [\n  ${tensors.join(",\n  ")}\n]}`;
    $("request").placeholder = "A message";
  } catch (error) {
    write($("answer"), error.message);
  }
}

async function chat(signal) {
  const messages = [{ role: "user", content: $("request").value }];
  const body = JSON.stringify({ model: $("target").value, messages, stream: true });
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((it) => it.startsWith("data: {"))) {
      const { error, choices } = JSON.parse(event.slice("data: ".length));
      if (error) throw new Error(error.message);
      $("answer").append(choices[0]?.delta.reasoning_content ?? "", choices[0]?.delta.content ?? "");
    }
  }
}

async function infer(signal) {
  // As text, since a tensor may hold NaN, which is not JSON.
  const text = await (await call(`${modelPath()}/infer`, $("request").value, signal)).text();
  write($("answer"), text.length > 100_000 ? `${text.slice(0, 100_000)}…` : text);
}

$("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (attempt) return attempt.abort();
  const began = performance.now();
  attempt = new AbortController();
  $("answer").className = "";
  write($("answer"), "");
  write($("timing"), "");
  write($("send"), "Stop");
  try {
    await ($("kind").value === "Chat" ? chat : infer)(attempt.signal);
  } catch (error) {
    if (error.name !== "AbortError") {
      $("answer").className = "bad";
      $("answer").append(error.message);
    }
  }
  attempt = null;
  write($("send"), "Send");
  write($("timing"), `${figures.format(performance.now() - began)} ms`);
});

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot hold every character, and no key has the others.
  sessionStorage.setItem("key", $("key").value.trim().replace(/[^!-~]/g, "?"));
  $("key").value = "";
  refresh();
});
$("change-key").addEventListener("click", () => {
  sessionStorage.removeItem("key");
  refresh();
});
$("scope").addEventListener("change", plot);
$("target").addEventListener("change", () => suggest(true));
$("kind").addEventListener("change", () => suggest(false));

for (const title of Object.keys(PLOTS)) {
  $("plots").append($("plot").content.cloneNode(true));
  write($("plots").lastElementChild.querySelector("span"), title);
}
for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
