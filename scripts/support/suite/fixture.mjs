// A stdio server with the tools, resources and prompts that the conformance suite asks for by name.
// fixture.mjs legacy speaks only the `initialize` revisions, and fixture.mjs modern all of them.
// A handler asks for input by its result. For an older client the SDK turns that into a request.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { ProtocolError, ResourceNotFoundError, Server } from "@modelcontextprotocol/server";
import { StdioServerTransport, serveStdio } from "@modelcontextprotocol/server/stdio";

const INVALID_PARAMS = -32602;
const STRING = { type: "string" };
const BYTES = Buffer.from("The suite does not decode media.").toString("base64");
const IMAGE = { type: "image", mimeType: "image/png", data: BYTES };

const text = (value) => ({ type: "text", text: value });
const embedded = (uri) => ({ type: "resource", resource: { uri, mimeType: "text/plain", text: uri } });
const result = (...content) => ({ content });
const said = (...blocks) => ({ messages: blocks.map((content) => ({ role: "user", content })) });

const form = (properties, message = "Fill this in.") => ({
  method: "elicitation/create",
  params: { message, requestedSchema: { type: "object", properties } },
});
const sample = (prompt = "Say something.") => ({
  method: "sampling/createMessage",
  params: { ...said(text(prompt)), maxTokens: 100 },
});
const ROOTS = { method: "roots/list", params: {} };
const NAME = form({ name: STRING });

const wanting = (inputRequests, requestState) => ({
  resultType: "input_required",
  inputRequests,
  requestState,
});

// A state is good only in the process that made it, so a changed one is unknown.
const states = new Map();
function stateFor(round) {
  const state = randomUUID();
  states.set(state, round);
  return state;
}

/** Asks until every question has its answer, and then shows the answers. */
function ask({ inputResponses = {} }, questions, shown = result) {
  const answered = Object.keys(questions).every((name) => name in inputResponses);
  return answered ? shown(text(JSON.stringify(inputResponses))) : wanting(questions);
}

/** Asks each round's questions in turn, and keeps its place in `requestState`. */
function inRounds(request, ...rounds) {
  const state = request.requestState();
  const next = state === undefined ? 0 : states.get(state);
  if (next === undefined) throw new ProtocolError(INVALID_PARAMS, "Unknown requestState");
  return rounds[next] ? wanting(rounds[next], stateFor(next + 1)) : result(text("state-ok"));
}

async function inSteps(report) {
  for (const percent of [0, 50, 100]) {
    await report(percent);
    await sleep(50);
  }
  return result(text("Done."));
}

const logging = (request) => inSteps((percent) => request.log("info", `${percent}%`));
const titled = [1, 2].map((n) => ({ const: `value${n}`, title: `Value ${n}` }));
const choice = { type: "string", enum: ["active", "inactive", "pending"] };

const TOOLS = {
  simple_text: () => result(text("Plain text.")),
  image_content: () => result(IMAGE),
  audio_content: () => result({ type: "audio", mimeType: "audio/wav", data: BYTES }),
  embedded_resource: () => result(embedded("test://embedded-resource")),
  multiple_content_types: () => result(text("Three kinds."), IMAGE, embedded("test://mixed")),
  error_handling: () => ({ ...result(text("This always fails.")), isError: true }),
  tool_with_logging: logging,
  logging_tool: logging,
  tool_with_progress: ({ notify, _meta: { progressToken } = {} }) =>
    inSteps(async (progress) => {
      const params = { progressToken, progress, total: 100 };
      if (progressToken !== undefined) await notify({ method: "notifications/progress", params });
    }),
  sampling: (request, { prompt }) => ask(request, { reply: sample(prompt) }),
  missing_capability: (request) => ask(request, { reply: sample() }),
  elicitation: (request, { message }) =>
    ask(request, { user: form({ username: STRING, email: STRING }, message) }),
  streaming_elicitation: (request) => ask(request, { user: NAME }),
  elicitation_sep1034_defaults: (request) =>
    ask(request, {
      defaults: form({
        name: { type: "string", default: "John Doe" },
        age: { type: "integer", default: 30 },
        score: { type: "number", default: 95.5 },
        status: { ...choice, default: "active" },
        verified: { type: "boolean", default: true },
      }),
    }),
  elicitation_sep1330_enums: (request) =>
    ask(request, {
      choices: form({
        untitledSingle: choice,
        titledSingle: { type: "string", oneOf: titled },
        legacyEnum: { ...choice, enumNames: ["On", "Off", "Waiting"] },
        untitledMulti: { type: "array", items: choice },
        titledMulti: { type: "array", items: { anyOf: titled } },
      }),
    }),
  input_required_result_elicitation: (request) => ask(request, { user_name: NAME }),
  input_required_result_sampling: (request) => ask(request, { capital_question: sample() }),
  input_required_result_capabilities: (request) => ask(request, { reply: sample() }),
  input_required_result_list_roots: (request) => ask(request, { client_roots: ROOTS }),
  input_required_result_request_state: (request) =>
    inRounds(request, { confirm: form({ ok: { type: "boolean" } }) }),
  input_required_result_tampered_state: (request) => inRounds(request, { confirm: NAME }),
  input_required_result_multiple_inputs: (request) =>
    inRounds(request, { user_name: NAME, greeting: sample(), client_roots: ROOTS }),
  input_required_result_multi_round: (request) =>
    inRounds(request, { step1: NAME }, { step2: form({ color: STRING }) }),
  trigger_tool_change: (_, __, server) => server.sendToolListChanged().then(() => result()),
  trigger_prompt_change: (_, __, server) => server.sendPromptListChanged().then(() => result()),
};

const PROMPTS = {
  simple_prompt: () => said(text("A plain prompt.")),
  prompt_with_arguments: (_, { arg1, arg2 }) => said(text(`${arg1} and ${arg2}`)),
  prompt_with_embedded_resource: (_, { resourceUri }) => said(embedded(resourceUri)),
  prompt_with_image: () => said(IMAGE, text("Describe it.")),
  input_required_result_prompt: (request) =>
    ask(request, { user_context: form({ context: STRING }) }, said),
};

const RESOURCES = {
  "test://static-text": { mimeType: "text/plain", text: "Fixed text." },
  "test://static-binary": { mimeType: "image/png", blob: BYTES },
  "test://watched-resource": { mimeType: "text/plain", text: "Watched." },
};

function read({ uri }) {
  const id = uri.match(/^test:\/\/template\/(\w+)\/data$/)?.[1];
  const found = id ? { mimeType: "text/plain", text: `Item ${id}` } : RESOURCES[uri];
  if (!found) throw new ResourceNotFoundError(uri);
  return { contents: [{ uri, ...found }] };
}

const listed = (table, more) =>
  Object.keys(table).map((name) => ({ name: `test_${name}`, description: name, ...more }));

function build() {
  const capabilities = {
    tools: { listChanged: true },
    prompts: { listChanged: true },
    resources: { subscribe: true },
    completions: {},
    logging: {},
  };
  const server = new Server({ name: "fixture", version: "1" }, { capabilities });
  const run = (table) => (params, request) => {
    const handler = table[params.name.replace(/^test_/, "")];
    if (!handler) throw new ProtocolError(INVALID_PARAMS, "Unknown name");
    return handler(request, params.arguments ?? {}, server);
  };
  const handlers = {
    "tools/list": () => ({ tools: listed(TOOLS, { inputSchema: { type: "object" } }) }),
    "tools/call": run(TOOLS),
    "prompts/list": () => ({ prompts: listed(PROMPTS) }),
    "prompts/get": run(PROMPTS),
    "resources/list": () => ({
      resources: Object.keys(RESOURCES).map((uri) => ({ uri, name: uri, description: uri })),
    }),
    "resources/templates/list": () => ({
      resourceTemplates: [{ uriTemplate: "test://template/{id}/data", name: "item" }],
    }),
    "resources/read": read,
    "resources/subscribe": () => ({}),
    "resources/unsubscribe": () => ({}),
    "completion/complete": () => ({ completion: { values: [] } }),
  };
  for (const [method, handler] of Object.entries(handlers)) {
    server.setRequestHandler(method, ({ params }, { mcpReq }) => handler(params, mcpReq));
  }
  return server;
}

if (process.argv[2] === "legacy") await build().connect(new StdioServerTransport());
else serveStdio(build);
