// An echo server on the official TypeScript SDK, over TLS on loopback: Streamable HTTP at /mcp and
// HTTP+SSE at /sse. It takes a file with key and certificate, prints its origin, and ends with stdin.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:https";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { SSEServerTransport } from "@modelcontextprotocol/sdk/server/sse.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { z } from "zod";

const sessions = new Map();

async function served(transport) {
  const server = new McpServer({ name: "echo", version: "1" });
  const echo = ({ text }) => ({ content: [{ type: "text", text }] });
  server.registerTool("echo", { inputSchema: { text: z.string() } }, echo);
  await server.connect(transport);
  return transport;
}

function streamable() {
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => sessions.set(id, transport),
  });
  return served(transport);
}

async function route(request, response) {
  const { pathname, searchParams } = new URL(request.url, "https://127.0.0.1");
  if (pathname === "/mcp") {
    const transport = sessions.get(request.headers["mcp-session-id"]) ?? (await streamable());
    await transport.handleRequest(request, response);
  } else if (pathname === "/sse" && request.method === "GET") {
    const transport = new SSEServerTransport("/messages", response);
    sessions.set(transport.sessionId, transport);
    await served(transport);
  } else if (pathname === "/messages") {
    await sessions.get(searchParams.get("sessionId")).handlePostMessage(request, response);
  } else {
    response.writeHead(404).end();
  }
}

const pem = readFileSync(process.argv[2]);
const site = createServer({ key: pem, cert: pem }, route);
site.listen(0, "127.0.0.1", () => console.log(`https://127.0.0.1:${site.address().port}`));
process.stdin.on("end", () => process.exit()).resume();
