// Usage: node typescript_clients.mjs URL TOKEN COMMAND...
// Calls the server with each major version of the SDK over each transport, and prints the results as JSON.
import * as v2Client from "@modelcontextprotocol/client";
import * as v2Stdio from "@modelcontextprotocol/client/stdio";
import * as v1Client from "@modelcontextprotocol/sdk/client/index.js";
import * as v1Stdio from "@modelcontextprotocol/sdk/client/stdio.js";
import * as v1Http from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [url, token, command, ...args] = process.argv.slice(2);
const versions = [
  [1, { ...v1Client, ...v1Stdio, ...v1Http }, {}],
  [2, { ...v2Client, ...v2Stdio }, { versionNegotiation: { mode: "auto" } }],
];
const results = {};
for (const [version, sdk, options] of versions) {
  const transports = {
    stdio: new sdk.StdioClientTransport({ command, args, env: process.env }),
    http: new sdk.StreamableHTTPClientTransport(new URL(url), {
      requestInit: { headers: { Authorization: `Bearer ${token}` } },
    }),
  };
  for (const [transportName, transport] of Object.entries(transports)) {
    const client = new sdk.Client({ name: "test", version: "1" }, options);
    await client.connect(transport);
    const callTool = (name, toolArguments) => client.callTool({ name, arguments: toolArguments });
    results[`${version} ${transportName}`] = {
      firstTool: (await client.listTools()).tools[0].name,
      sum: (await callTool("add", { a: 1, b: 2 })).structuredContent,
      isError: (await callTool("raise_error", {})).isError,
      imageType: (await callTool("get_edge_case_value", { case: "image" })).content[1].mimeType,
      unknownToolCode: await callTool("unknown_tool", {}).catch((error) => error.code),
    };
    await client.close();
  }
}
console.log(JSON.stringify(results));
