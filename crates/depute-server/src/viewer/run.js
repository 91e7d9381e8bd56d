
// One run's page.

/** The button that cancels or resumes a run, where its status allows either. */
function controls(run, complaint, refresh) {
  const action = { running: "Cancel", interrupted: "Resume", failed: "Resume" }[run.status];
  const onclick = acting(complaint, () => post(`runs/${run.run}/${action.toLowerCase()}`).then(refresh));
  return action && h("button", { onclick }, action);
}

function runPage(signal, id) {
  const [heading, summary, outcome, waiting] = [h(".line"), h(""), h(".stack"), h(".cards.stack")];
  const [complaint, detail] = [h("p.error", { role: "alert" }), detailPane(signal)];
  let run, status;
  const steps = stepTree((row) => detail.show(run, row));
  const refresh = watchRun(id, signal, (latest, drafts) => {
    if (run !== (run = latest)) describe();
    steps.show(run, drafts);
  });
  const describe = () => {
    const fork = run.forked_from;
    fill(summary, facts({
      Started: moment(run.started_at), Time: run.status !== "running" && duration(run.task.milliseconds), [fork ? "Tokens since the fork" : "Tokens"]: tokens(run.usage),
      Attachments: run.input.at(-1)?.attachments,
      Cost: run.usage.cost && dollars(run.usage), Session: run.session, Run: h("span.mono", run.run),
      "Forked from": fork && h("a", { href: `#/runs/${fork.run}` }, `step ${fork.step} of ${fork.run.slice(0, 8)}`),
    }));
    syncCards(waiting, cardsOf(run, () => (refresh(), countWaiting())), false);
    if (status === (status = run.status + (run.error ?? ""))) return;
    fill(heading, badge(run.status), h("h1.grow", run.prompt.slice(0, 400)), controls(run, complaint, refresh));
    fill(outcome,
      run.text !== null && h("section.card.outcome", { tabIndex: 0 }, passage("Answer", run.text || " ", ".prose")),
      run.error && h("section.card.outcome.failed", { tabIndex: 0 }, passage("Error", run.error, ".prose")));
  };
  const page = h(".run.stack", heading, summary, complaint, outcome, h(".panes", waiting, steps.element, detail.element));
  return Object.assign(page, { move: steps.move });
}
