
// Pages, keys and the theme.

const SHORTCUTS = {
  "r  i  c": "Runs, inbox, chat",
  "/": "Search the runs",
  "↓  ↑  j  k": "The next or the previous run or step",
  "←  →": "Fold or unfold an agent",
  f: "Fork from the step",
  Esc: "Leave a text field",
};

const agents = get("models").then(({ data }) => data.map((model) => model.id));
agents.then((names) => (byId("to-chat").hidden = !names.length), report);

const countWaiting = repeat(new AbortController().signal, 3000, async () => {
  const { runs, has_more } = await get("runs?status=paused&limit=99");
  const count = `${runs.length}${has_more ? "+" : ""}`;
  Object.assign(byId("waiting-count"), { hidden: !runs.length, textContent: count });
  document.title = runs.length ? `(${count}) Depute` : "Depute";
});

let visit;

function route() {
  const [, name, key] = location.hash.split("/");
  if (name === "chat" && !key) return location.replace(sessionStorage.chat ?? newChat());
  visit?.abort();
  visit = new AbortController();
  const isRun = name === "runs" && /^[0-9a-f]{20}$/i.test(key);
  const [page, tab] = name === "inbox" ? [inboxPage, name] : name === "chat" ? [chatPage, name] : [isRun ? runPage : listPage, "runs"];
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.id === `to-${tab}` ? "page" : null;
  fill(byId("page"), page(visit.signal, key));
}

function showShortcuts() {
  const rows = Object.entries(SHORTCUTS).map(([keys, meaning]) => [h("dt.line", keys.split("  ").map((key) => h("kbd", key))), h("dd", meaning)]);
  openDialog("Keyboard shortcuts", h("dl.shortcuts", rows));
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog")) return;
  const { key, target } = event;
  const isTyping = target.matches("input, textarea, select") && !(target.id === "search" && key === "ArrowDown");
  if (isTyping) return key === "Escape" && target.blur();
  const { move } = byId("page").firstChild;
  const [down, up] = [1, -1].map((by) => move && (() => move(by)));
  const click = (id) => () => byId(id)?.checkVisibility() && byId(id).click();
  const act = {
    j: down, ArrowDown: down, k: up, ArrowUp: up, "?": showShortcuts, "/": () => byId("search")?.focus(),
    r: click("to-runs"), i: click("to-inbox"), c: click("to-chat"), f: click("fork"),
  }[key];
  if (act) act(event.preventDefault());
});

const root = document.documentElement;
root.dataset.theme = localStorage.theme ?? "";
byId("theme").onclick = () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
};
byId("keys").onclick = showShortcuts;
addEventListener("hashchange", route);
route();
