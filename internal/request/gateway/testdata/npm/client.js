// Drives a published server with the TypeScript SDK's client, and prints what it saw.
//
//   node client.js SDK SCRIPT (URL | COMMAND [ARG...])
const [sdk, script, command, ...args] = process.argv.slice(2);
const modules = sdk === "1"
  ? ["sdk/client/index.js", "sdk/client/stdio.js", "sdk/client/streamableHttp.js"]
  : ["client", "client/stdio"];
const { Client, StdioClientTransport, StreamableHTTPClientTransport } =
  Object.assign({}, ...await Promise.all(modules.map((name) => import("@modelcontextprotocol/" + name))));

async function connect(env) {
  const client = new Client({ name: "test", version: "1" }, {
    capabilities: { sampling: {} },
    ...(sdk === "2" && { versionNegotiation: { mode: "auto" } }),
  });
  const sampling = sdk === "1" ? (await import("@modelcontextprotocol/sdk/types.js")).CreateMessageRequestSchema : "sampling/createMessage";
  client.setRequestHandler(sampling, () => ({ model: "none", role: "assistant", content: { type: "text", text: "sampled" } }));
  await client.connect(command.startsWith("http:")
    ? new StreamableHTTPClientTransport(new URL(command))
    : new StdioClientTransport({ command, args, env }));
  return client;
}
const client = await connect(process.env);

const print = (value) => console.log(JSON.stringify(value));
const call = (name, input, options) => {
  const params = { name, arguments: input };
  return sdk === "1" ? client.callTool(params, undefined, options) : client.callTool(params, options);
};

await {
  async everything() {
    print(await client.listPrompts());
    print(await client.listResourceTemplates());
    print(await call("echo", { message: "<héllo> 🙂" }));
    print(await call("get-tiny-image", {}));
    print(await call("get-structured-content", { location: "Chicago" }));
    print(await call("trigger-sampling-request", { prompt: "hi" }));
    print(await call("get-sum", { a: "not a number" }));
    print(await client.listTools());
  },
  async filesystem() {
    print(await client.listTools());
    for (const content of ["a", "b", "a"]) {
      print(await call("write_file", { path: "note.txt", content }));
      print(await call("read_text_file", { path: "note.txt" }));
    }
    print(await call("write_file", { path: "large.txt", content: "x".repeat(3 << 20) }));
  },
  async memory() {
    print(await client.listTools());
    const entities = [{ name: "lamp", entityType: "item", observations: ["is lit"] }];
    print(await call("create_entities", { entities }));
    print(await call("create_entities", { entities }));
    print(await call("read_graph", {}));
    print(await call("delete_entities", { entityNames: ["lamp"] }));
  },
  // A second server has another file, and each gets the same writes.
  async twins() {
    const both = [client, await connect({ ...process.env, MEMORY_FILE_PATH: process.env.SECOND_FILE })];
    for (let i = 0; i < 10; i++) {
      const entities = [{ name: "item " + i, entityType: "item", observations: [] }];
      await Promise.all(both.map((c) => c.callTool({ name: "create_entities", arguments: { entities } })));
    }
    for (const c of both) {
      print((await c.callTool({ name: "read_graph", arguments: {} })).structuredContent.entities.length);
    }
    await both[1].close();
  },
  async simple() {
    print(await call("test_simple_text", {}));
  },
  // The client times out, and calls again.
  async retry() {
    const slow = (options) => call("trigger-long-running-operation", { duration: 2, steps: 2 }, options);
    await slow({ timeout: 500 }).catch((error) => print(error.message));
    print(await slow());
  },
}[script]();
await client.close();
