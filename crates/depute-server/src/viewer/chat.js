
// A conversation. It is a stored session, and each turn is a run.

function newChat() {
  const random = crypto.getRandomValues(new Uint32Array(2));
  return `#/chat/chat-${[...random].map((number) => number.toString(36)).join("")}`;
}

/** What the deepest agent at work is doing. */
function activity(task) {
  const step = task.steps.find((open) => !open.number);
  return step?.task ? activity(step.task) : `${task.agent} ${step ? `calls ${step.name}` : "is thinking"}…`;
}

function chatTurn(id, signal, changed) {
  const [said, reply, waiting, footer] = [h(".said.prose"), h(".reply.prose"), h(".stack"), h(".line.faint")];
  const complaint = h("p.error", { role: "alert" });
  const turn = h("article.turn.stack", said, waiting, reply, complaint, footer);
  let shown;
  const refresh = watchRun(id, signal, (run, drafts) => changed(() => {
    // An answer's draft stays until the answer itself has been fetched.
    const text = run.text ?? run.error ?? (run.status === "running" ? drafts.get(0) ?? reply.textContent : "");
    if (reply.textContent !== text) reply.textContent = text;
    if (shown === (shown = run)) return;
    [said.textContent, turn.isBusy, turn.isWaiting] = [run.prompt, run.status === "running", run.status === "paused"];
    const speaker = run.task.steps.findLast((step) => step.agent)?.agent ?? run.agent;
    reply.classList.toggle("error", run.error !== null);
    syncCards(waiting, cardsOf(run, () => (refresh(), countWaiting())));
    const progress = turn.isBusy ? activity(run.task) : `${speaker} · ${duration(run.task.milliseconds)} · ${tokens(run.usage)} tokens`;
    fill(footer, run.status !== "done" && badge(run.status), h("span", progress), h("a", { href: `#/runs/${id}` }, "See the steps"), controls(run, complaint, refresh));
  }));
  return Object.assign(turn, { isBusy: true });
}

function chatPage(signal, session) {
  sessionStorage.chat = location.hash;
  const [turns, complaint] = [h(".turns.stack", { role: "log" }), h("p.error", { role: "alert" })];
  const agent = h("select", { ariaLabel: "Agent" });
  const changed = (change) => {
    const isAtEnd = turns.scrollTop + turns.clientHeight >= turns.scrollHeight - 40;
    change();
    if (isAtEnd) turns.scrollTop = turns.scrollHeight;
  };
  const add = (id) => {
    turns.querySelector(".empty")?.remove();
    turns.append(chatTurn(id, signal, changed));
    turns.scrollTop = turns.scrollHeight;
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send.click();
  };
  const input = h("textarea", { rows: 1, required: true, placeholder: "Message the team", ariaLabel: "Message", onkeydown });
  const send = h("button.main", "Send");
  const onsubmit = acting(complaint, async () => {
    if (turns.lastChild?.isBusy) throw new Error("Wait for the answer, or cancel it.");
    if (turns.lastChild?.isWaiting) throw new Error("Answer the waiting call first.");
    add((await post("runs", { prompt: input.value, agent: agent.value, session })).run);
    input.value = "";
  });
  Promise.all([agents, get(`runs?${new URLSearchParams({ session })}`, signal)]).then(([names, { runs }]) => {
    fill(agent, names.map((name) => h("option", { selected: name === runs[0]?.agent }, name)));
    if (!runs.length) fill(turns, h(".empty", `Ask ${names[0]} anything. Each turn is kept as a run.`));
    runs.reverse().forEach((run) => add(run.run));
    input.focus();
  }, report);
  const fresh = h("button", { onclick: () => (location.hash = newChat()) }, "New chat");
  return h(".page.slim.chat.stack", h(".line", h("h1.grow", "Chat"), agent, fresh), turns, complaint, h("form.card.composer", { onsubmit }, input, send));
}
