// Runs a plan through an official TypeScript SDK client: drive.mjs legacy|modern COMMAND… < plan
// It is the twin of harness/drive_sdk.py, which describes the plan and the output.
import { readFileSync } from "node:fs";

const [era, command, ...args] = process.argv.slice(2);
const modern = era === "modern";
const from = (path, legacyPath) =>
  import(modern ? `@modelcontextprotocol/client${path}` : `@modelcontextprotocol/sdk/${legacyPath}.js`);
const { Client } = await from("", "client/index");
const { StdioClientTransport } = await from("/stdio", "client/stdio");
const types = modern ? {} : await from("", "types");

const { steps, roots = [] } = JSON.parse(readFileSync(0, "utf8"));
const client = new Client(
  { name: "drive", version: "1" },
  {
    capabilities: { elicitation: { form: {}, url: {} }, sampling: {}, roots: {} },
    ...(modern ? { versionNegotiation: { mode: "auto" } } : {}),
  },
);
const answer = (method, schema, result) =>
  client.setRequestHandler(modern ? method : types[schema], async () => result);
answer("roots/list", "ListRootsRequestSchema", { roots: roots.map((uri) => ({ uri })) });
answer("elicitation/create", "ElicitRequestSchema", { action: "accept", content: { name: "Ada" } });
answer("sampling/createMessage", "CreateMessageRequestSchema", {
  role: "assistant",
  model: "none",
  content: { type: "text", text: "sampled" },
});
await client.connect(new StdioClientTransport({ command, args, stderr: "ignore" }));

const verbs = {
  "tools/list": () => client.listTools(),
  "tools/call": (params, options) =>
    modern ? client.callTool(params, options) : client.callTool(params, undefined, options),
  "resources/list": () => client.listResources(),
  "resources/templates/list": () => client.listResourceTemplates(),
  "resources/read": (params) => client.readResource(params),
  "prompts/list": () => client.listPrompts(),
  "prompts/get": (params) => client.getPrompt(params),
  "completion/complete": (params) => client.complete(params),
};
const outcomes = [];
for (const [method, params] of steps) {
  const progress = [];
  const options = { onprogress: (each) => progress.push(each.progress) };
  try {
    outcomes.push({ result: await verbs[method](params, options), progress });
  } catch (error) {
    outcomes.push({ error: { code: error.code, message: error.message } });
  }
}
console.log(JSON.stringify(outcomes));
await client.close();
