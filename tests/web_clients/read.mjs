// Usage: node read.mjs CLIENT URL SCENE...  Prints, as JSON, what the client made of each scene.
// In the scene "stopped", the user presses Stop once the last call has begun.
// In "run-stopped", the user presses Stop at a tool's first progress.
const [client, url, ...scenes] = process.argv.slice(2);
let warnings;
console.warn = console.error = (...words) => warnings.push(words.join(" "));

async function agUi(scene) {
  const { HttpAgent } = await import("@ag-ui/client");
  const agent = new HttpAgent({ url: `${url}/ag-ui/${scene}`, threadId: "thread" });
  const seen = { offered: [], custom: [], data: [], endings: [], steps: [], subagents: [] };
  await agent.runAgent({ runId: "run" }, {
    onToolCallEndEvent: ({ event, toolCallArgs }) => void seen.offered.push([event.toolCallId, toolCallArgs]),
    onCustomEvent({ event }) {
      seen.custom.push(event.name);
      seen.data.push([event.name, event.value]);
      if (scene === "stopped" && event.value.id === "call_c") agent.abortRun();
      if (scene === "run-stopped" && event.name === "tool_run_progress") agent.abortRun();
    },
    onStepFinishedEvent: ({ event }) => void seen.steps.push(event.stepName),
    onEvent({ event }) {
      if (event.type.startsWith("SUBAGENT")) seen.subagents.push([event.type, event.parentToolCallId ?? event.code]);
    },
    onRunFinishedEvent({ event, outcome, pendingToolCallIds }) {
      seen.endings.push(outcome);
      Object.assign(seen, { pending: pendingToolCallIds, usage: event.usage, run: [event.threadId, event.runId] });
    },
    onRunErrorEvent({ event }) {
      seen.endings.push(`error: ${event.code}`);
      seen.error = event.message;
    },
  });
  return { ...seen, messages: agent.messages };
}

async function aiSdk(scene) {
  const ai = await import(client);
  const seen = { offered: [], custom: [], data: [], requests: 0 };
  // What useChat keeps, without React.
  const state = {
    status: "ready",
    messages: [],
    pushMessage: (message) => state.messages.push(message),
    popMessage: () => state.messages.pop(),
    replaceMessage(index, message) {
      state.messages[index] = message;
      if (scene === "stopped" && message.parts.some((part) => part.toolCallId === "call_c")) chat.stop();
    },
    snapshot: (value) => structuredClone(value),
  };
  const chat = new (class extends ai.AbstractChat {})({
    state,
    transport: new ai.DefaultChatTransport({
      api: `${url}/ai-sdk/${scene}`,
      fetch: (...request) => (seen.requests++, fetch(...request)),
    }),
    sendAutomaticallyWhen: (options) => seen.requests < 2 && ai.lastAssistantMessageIsCompleteWithToolCalls(options),
    onToolCall: ({ toolCall }) => void seen.offered.push([toolCall.toolCallId, toolCall.input]),
    onData({ type, data }) {
      seen.custom.push(type);
      seen.data.push([type.replace("data-", ""), data]);
      if (scene === "run-stopped" && type === "data-tool_run_progress") chat.stop();
    },
    onFinish: ({ finishReason, isAbort }) => Object.assign(seen, { finishReason, isAbort }),
  });
  await chat.sendMessage({ text: "hi" });
  return { ...seen, status: chat.status, error: chat.error?.message, message: chat.messages[1] };
}

// When a run is aborted, the AG-UI client cancels a reader that has failed, and drops the promise.
process.on("unhandledRejection", (error) => {
  if (error?.name !== "AbortError") throw error;
});

const results = {};
for (const scene of scenes) {
  warnings = [];
  results[scene] = { ...(await (client === "ag-ui" ? agUi : aiSdk)(scene)), warnings };
}
console.log(JSON.stringify(results));
