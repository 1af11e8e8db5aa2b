// Usage: node converse.mjs CLIENT URL SCENE...  Holds a conversation of three turns in each scene.
// The page has two tools of its own: "look" answers, and "fail" fails.
const [client, url, ...scenes] = process.argv.slice(2);

async function agUi(scene) {
  const { HttpAgent } = await import("@ag-ui/client");
  const agent = new HttpAgent({ url: `${url}/ag-ui/${scene}` });
  const tools = ["look", "fail"].map((name) => ({ name, description: "", parameters: { type: "object" } }));
  for (const content of ["First", "Second", "Third"]) {
    agent.addMessage({ id: content, role: "user", content });
    for (let calls = [null]; calls.length; ) {
      calls = [];
      const onToolCallEndEvent = ({ event, toolCallName: name }) => {
        if (tools.some((tool) => tool.name === name)) calls.push([event.toolCallId, name]);
      };
      await agent.runAgent({ tools }, { onToolCallEndEvent });
      for (const [toolCallId, name] of calls) {
        const result = name === "look" ? { content: "Seen" } : { content: "", error: "Broken" };
        agent.addMessage({ id: crypto.randomUUID(), role: "tool", toolCallId, ...result });
      }
    }
  }
  return {};
}

async function aiSdk(scene) {
  const ai = await import(client);
  const state = {
    status: "ready",
    messages: [],
    pushMessage: (message) => state.messages.push(message),
    popMessage: () => state.messages.pop(),
    replaceMessage: (index, message) => (state.messages[index] = message),
    snapshot: (value) => structuredClone(value),
  };
  let calls = [];
  const chat = new (class extends ai.AbstractChat {})({
    state,
    transport: new ai.DefaultChatTransport({ api: `${url}/ai-sdk/${scene}` }),
    onToolCall: ({ toolCall }) => void calls.push(toolCall),
  });
  for (const text of ["First", "Second", "Third"]) {
    await chat.sendMessage({ text });
    while (calls.length) {
      for (const { toolName: tool, toolCallId } of calls.splice(0)) {
        const result = tool === "look" ? { output: "Seen" } : { state: "output-error", errorText: "Broken" };
        await chat.addToolOutput({ tool, toolCallId, ...result });
      }
      await chat.sendMessage();
    }
  }
  return { valid: (await ai.safeValidateUIMessages({ messages: chat.messages })).success };
}

const results = {};
for (const scene of scenes) results[scene] = await (client === "ag-ui" ? agUi : aiSdk)(scene);
console.log(JSON.stringify(results));
