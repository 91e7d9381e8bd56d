
// The list of runs.

const FILTERS = { "": "All", running: "Running", paused: "Paused", interrupted: "Interrupted", failed: "Failed", done: "Done" };
const listing = { search: "", status: "" };

function listPage(signal) {
  const heads = h(".heads", h("span", "Status"), h("span", "Prompt"), h("span.wide", "Agent"),
    h("span.number.wide", "Tokens"), h("span.number.wide", "Cost"), h("span.number", "Started"));
  const [table, filters] = [h(".card.runs"), h(".line", { role: "group", ariaLabel: "Status" })];
  let [before, shown, last] = [[], "", null];
  const turn = (change) => () => (change(), refresh());
  const older = h("button", { hidden: true, onclick: turn(() => before.push(last)) }, "Older");
  const newer = h("button", { hidden: true, onclick: turn(() => before.pop()) }, "Newer");
  const choose = (change) => {
    Object.assign(listing, change);
    [...filters.children].forEach((button) => (button.ariaPressed = button.value === listing.status));
    before = [];
    refresh();
  };
  const refresh = repeat(signal, 2000, async () => {
    const asked = Object.entries({ ...listing, before: before.at(-1) }).filter(([, value]) => value);
    const { runs, has_more } = await get(`runs?${new URLSearchParams(asked)}`, signal);
    [older.hidden, newer.hidden, last] = [!has_more, !before.length, runs.at(-1)?.run];
    if (shown === (shown = JSON.stringify([asked, runs]))) return;
    const focused = document.activeElement.href;
    const none = asked.length ? "No run fits." : "No runs yet. They appear here as they start.";
    fill(table, runs.length ? [heads, runs.map(runRow)] : h(".empty", none));
    [...table.children].find((row) => focused && row.href === focused)?.focus();
  });
  fill(filters, Object.entries(FILTERS).map(([value, label]) =>
    h("button.quiet", { value, onclick: () => choose({ status: value }) }, label)));
  const search = h("input.grow", {
    type: "search", id: "search", value: listing.search, placeholder: "Search prompts, agents and ids", ariaLabel: "Search runs",
    style: { minWidth: "220px" }, oninput: () => choose({ search: search.value.trim() }),
  });
  choose({});
  const page = h(".page.stack", h("h1", "Runs"), h(".line", search, filters), table, h(".line", newer, older));
  page.move = (by) => {
    const rows = [...table.querySelectorAll("a")];
    (rows[rows.indexOf(document.activeElement) + by] ?? (by < 0 ? search : null))?.focus();
  };
  return page;
}

function runRow(run) {
  return h("a", { href: `#/runs/${run.run}` }, badge(run.status), h("span.clip", run.prompt), h("span.clip.faint.wide", run.agent),
    h("span.number.wide", tokens(run.usage)), h("span.number.wide", dollars(run.usage)), h("span.number", moment(run.started_at)));
}
