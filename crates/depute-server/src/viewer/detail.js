
// One step in full, and forking from it.

const MOST_SHOWN = 50_000;

function passage(title, text, kind = "pre") {
  if (!text) return null;
  const body = h(kind, text.slice(0, MOST_SHOWN));
  const onclick = ({ target }) => ((body.textContent = text), target.remove());
  return h("", h("h3", title), body, text.length > MOST_SHOWN && h("button.quiet", { onclick }, "Show all"));
}

function spending(usage) {
  const count = (number) => number && number.toLocaleString("en");
  return usage && {
    In: count(usage.input_tokens), Cached: count(usage.cache_read_tokens), Out: count(usage.output_tokens),
    Reasoning: count(usage.reasoning_tokens), Cost: usage.cost && dollars(usage),
  };
}

function stepDetail(run, row, step) {
  const heading = h(".line", h("h2.grow", row.name), step?.number && h("button", { id: "fork", onclick: () => forkDialog(run, step) }, "Fork from here"));
  const stage = step?.stage !== "turn" && step?.stage?.replaceAll("_", " ");
  const summary = facts({ Step: step?.number, Stage: stage, Time: !row.isLive && row.began !== null && duration(row.took), ...spending(row.usage) });
  if (row.draft !== undefined) return [heading, passage("Writing", row.draft, ".prose")];
  if (!step) {
    const earlier = run.input.slice(0, -1).map(({ role, text }) => passage(`Earlier, ${role}`, text, ".prose.faint"));
    return [heading, summary, passage("Prompt", run.prompt, ".prose"), earlier];
  }
  if (step.type === "call") {
    const result = passage(step.is_error ? "Error" : "Result", step.result, step.task ? ".prose" : "pre");
    const { task, context } = step.arguments;
    const isTask = step.task && typeof task === "string";
    const given = isTask ? [passage("Task", task, ".prose"), passage("Context", context, ".prose")] : passage("Arguments", pretty(step.arguments));
    return [heading, summary, given, result, passage("Call id", step.id, ".mono")];
  }
  const { system, parameters = {} } = step.briefing ?? {};
  const title = step.is_error ? "Error" : { plans: "Plan", summarises: "Summary" }[PURPOSES[step.stage]];
  return [
    heading, summary, passage("Reasoning", step.reasoning, ".prose.faint"),
    passage(title ?? "Reply", step.text, ".prose") ?? h("p.faint", "It wrote no text, only calls."),
    passage("System prompt", system), passage("Parameters", Object.keys(parameters).length && pretty(parameters)),
  ];
}

/** The tree has only the starts of long texts, so a step that is chosen is fetched whole. */
function detailPane(signal) {
  const element = h("aside.card.detail.stack", { ariaLabel: "Details of the step" });
  let shown;
  const show = async (run, row) => {
    const state = JSON.stringify([row.key, row.step?.number, row.step?.began, row.draft, row.usage, run.status]);
    if (shown === (shown = state)) return;
    fill(element, stepDetail(run, row, row.step));
    if (!row.step?.number) return;
    element.ariaBusy = true;
    await sleep(40);
    const whole = shown === state && (await get(`runs/${run.run}/steps/${row.step.number}`, signal).catch(report));
    if (whole && shown === state) fill(element, stepDetail(run, row, { ...whole, task: row.task })).ariaBusy = false;
  };
  return { element, show };
}

function forkDialog(run, step) {
  const prompt = h("textarea", { rows: 3, value: run.prompt });
  const [original, result] = [prompt.value, h("textarea", { rows: 3, placeholder: "Leave empty to keep the recorded result" })];
  const body = [
    h("p.faint", `A new run keeps the steps before step ${step.number} and goes on anew. No call that the original made runs again without approval, unless its tool is idempotent.`),
    h("label", "The lead's prompt; steps that are kept do not see a change", prompt),
    step.type === "call" && h("label", `Result of ${step.name}`, result),
  ];
  openDialog(`Fork from step ${step.number}`, body, "Fork", async () => {
    const changes = { ...(prompt.value !== original && { prompt: prompt.value }), ...(result.value && { result: result.value }) };
    location.hash = `#/runs/${(await post(`runs/${run.run}/fork`, { at: step.number, ...changes })).run}`;
  });
}
