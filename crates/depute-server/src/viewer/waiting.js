
// Calls that wait for a person, and the inbox of all of them.

const REASONS = {
  approval: { need: "asks to call", yes: "Approve", field: "Reason, if you deny it" },
  caller: { need: "needs the result of", field: "The result, or a reason to deny it" },
  in_doubt: {
    need: "was interrupted in",
    yes: "Run it again",
    field: "The result, or a reason to deny it",
    warning: "It may have taken effect. Check before you run it again.",
  },
};

function waitingCard(run, call, answered, context) {
  const { need, yes, field, warning } = REASONS[call.reason];
  const [complaint, input] = [h("p.error", { role: "alert" }), h("input.grow", { placeholder: field, ariaLabel: field })];
  const button = (kind, label, answer) => {
    const onclick = acting(complaint, async () => post(`runs/${run.run}/resume`, answer()).then(answered));
    return h(`button${kind}`, { onclick }, label);
  };
  const result = () => {
    if (!input.value) throw new Error("Type the result first.");
    return { results: { [call.id]: input.value } };
  };
  return h(
    "section.card.waiting.stack",
    context,
    h("h2", h("span.faint", `${call.agent.replaceAll("/", " › ")} ${need} `), call.name),
    h("pre", pretty(call.arguments)),
    warning && h("p", warning),
    h(
      ".line",
      yes && button(call.reason === "approval" ? ".main" : "", yes, () => ({ approve: [call.id] })),
      call.reason !== "approval" && button(".main", "Give result", result),
      button("", "Deny", () => ({ deny: { [call.id]: input.value } })),
      input,
    ),
    complaint,
  );
}

/** Cards stay as they are while their calls wait, so that nothing moves under a person's hand. */
function syncCards(list, entries) {
  const wanted = new Map(entries);
  for (const card of [...list.children]) if (!wanted.delete(card.key)) card.remove();
  for (const [key, make] of wanted) list.append(Object.assign(make(), { key }));
}

/** A run that is being driven takes no answer until it has paused. */
function cardsOf(run, answered, context = () => null) {
  const calls = run.status === "running" ? [] : run.waiting;
  return calls.map((call) => [call.id + call.reason, () => waitingCard(run, call, answered, context())]);
}

function inboxPage(signal) {
  const [list, more] = [h(".stack"), h("p.faint", { hidden: true }, "Older runs wait too, and appear as you answer these.")];
  const empty = h(".card.empty", { hidden: true }, "Nothing is waiting for you.");
  let known = new Map();
  const refresh = repeat(signal, 2000, async () => {
    const { runs, has_more } = await get("runs?status=paused", signal);
    const load = async ({ run, updated_at }) =>
      known.get(run)?.updated_at === updated_at ? known.get(run) : get(`runs/${run}?brief=true`, signal);
    const loaded = await Promise.all(runs.reverse().map(load));
    known = new Map(loaded.map((run) => [run.run, run]));
    const context = (run) => () =>
      h(".line", h("a.clip.grow", { href: `#/runs/${run.run}` }, run.prompt), h("span.faint", moment(run.updated_at)));
    syncCards(list, loaded.flatMap((run) => cardsOf(run, () => (refresh(), countWaiting()), context(run))));
    [empty.hidden, more.hidden] = [runs.length > 0, !has_more];
  });
  return h(".page.slim.stack", h("h1", "Inbox"), list, empty, more);
}
