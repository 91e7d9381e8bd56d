
// A run as a tree and a timeline. Only the rows in view exist, so any length is quick.

const ROW = 30;
const PURPOSES = { planning: "plans", planning_and_tool_calling: "plans", summary: "summarises", final_response: "answers" };
const WAITS = { approval: "waits for approval", caller: "waits for a result", in_doubt: "is in doubt" };

/** The tree as a list. A delegation and the task that it opened are one row. */
function flatten(run, drafts, folded) {
  const rows = [];
  const isLive = run.status === "running";
  const now = run.task.milliseconds + (isLive ? Math.max(0, Date.now() - run.updated_at) : 0);
  const addTask = (task, step, depth, isOpen) => {
    const key = `task ${task.frame}`;
    const began = step?.began ?? 0;
    const took = isOpen && isLive ? now - began : task.milliseconds;
    const note = step ? step.arguments.task : run.prompt;
    rows.push({ key, kind: "agent", depth, step, task, name: task.agent, note, began, took, usage: task.usage, folds: true });
    if (folded.has(key)) return;
    task.steps.forEach((inner, index) => addStep(inner, `${task.frame} ${index}`, depth + 1, task, index));
    if (isOpen && isLive && task.steps.every((inner) => inner.number)) {
      const [from, draft] = [began + task.milliseconds, drafts.get(task.frame) ?? ""];
      const live = { name: "model", note: draft.slice(-120) || "thinking…", draft, began: from, took: now - from, isLive };
      rows.push({ key: `${task.frame} ${task.steps.length}`, kind: "model", depth: depth + 1, ...live });
    }
  };
  const addStep = (step, key, depth, task, index) => {
    if (step.task) return addTask(step.task, step, depth, !step.number);
    const isRunning = isLive && !step.number && step.began !== null && !step.waiting;
    const row = { key, kind: step.type, depth, step, began: step.began, took: isRunning ? now - step.began : step.milliseconds, isLive: isRunning };
    if (step.type === "call") return rows.push({ ...row, name: step.name });
    const name = (step.agent === task.agent ? "" : `${step.agent} · `) + (step.model.replace(/^[^:]*:/, "") || "model");
    rows.push({ ...row, name, usage: step.usage, next: task.steps[index + 1]?.name });
  };
  addTask(run.task, null, 0, run.text === null);
  return [rows, Math.max(now, 1)];
}

function noteOf({ note, step, next }) {
  if (!step || step.task) return typeof note === "string" ? note.slice(0, 200) : "";
  if (step.type === "model") return [PURPOSES[step.stage], step.text].filter(Boolean).join(": ") || (next && `chooses ${next}`);
  return WAITS[step.waiting] ?? `${JSON.stringify(step.arguments).slice(0, 200)}${step.result === null ? "" : ` → ${step.result}`}`;
}

function stepTree(onSelect) {
  const [canvas, total, folded] = [h(""), h("span.number.wide"), new Set()];
  const tree = h(".tree", { role: "tree", tabIndex: 0, ariaLabel: "Steps", onscroll: () => paint() }, canvas);
  let [rows, span, selected, latest] = [[], 1, "task 0", []];
  const place = () => Math.max(0, rows.findIndex((row) => row.key === selected));

  const draw = (row, index) => {
    const { step, began, took } = row;
    const tone = step?.is_error ? ".failed" : step?.waiting ? ".waits" : "";
    const extent = { left: `min(${(began / span) * 100}%, 100% - 3px)`, width: `${(took / span) * 100}%` };
    const onpointerdown = ({ target }) => (target.matches(".mark") && row.folds ? fold(row, !folded.has(row.key)) : select(index));
    const properties = {
      id: `row-${index}`, role: "treeitem", ariaLevel: row.depth + 1, ariaSelected: row.key === selected,
      ariaExpanded: row.folds ? !folded.has(row.key) : null, style: { top: `${index * ROW}px` }, onpointerdown,
    };
    return h(`.step.${row.kind}${tone}`, properties,
      h("span.number", step?.number),
      h(".what", h("span.rails", { style: { width: `${row.depth * 18}px` } }), h("span.mark"), h("span.name.clip", row.name), h("span.clip.faint", noteOf(row))),
      h("span.number.wide", row.usage && tokens(row.usage)),
      h("span.number", began !== null && duration(took)),
      h(".track.wide", began !== null && h(`.bar${row.isLive ? ".live" : ""}`, { style: extent })));
  };
  const paint = () => {
    const first = Math.max(0, Math.floor(tree.scrollTop / ROW) - 10);
    fill(canvas, rows.slice(first, first + Math.ceil(innerHeight / ROW) + 20).map((row, index) => draw(row, first + index)));
    tree.setAttribute("aria-activedescendant", `row-${place()}`);
  };
  const show = (run, drafts) => {
    const isFirst = !rows.length;
    const isAtEnd = !isFirst && tree.scrollTop + tree.clientHeight >= tree.scrollHeight - ROW;
    [rows, span] = flatten(...(latest = [run, drafts]), folded);
    canvas.style.height = `${rows.length * ROW}px`;
    total.textContent = duration(span);
    if (isAtEnd && run.status === "running") tree.scrollTop = tree.scrollHeight;
    if (isFirst) return select(rows.findIndex((row) => row.step?.waiting));
    paint();
    onSelect(rows[place()]);
  };
  const select = (index) => {
    index = Math.max(0, Math.min(index, rows.length - 1));
    selected = rows[index].key;
    tree.scrollTop = Math.max(Math.min(tree.scrollTop, index * ROW), (index + 1) * ROW - tree.clientHeight);
    paint();
    onSelect(rows[index]);
  };
  const fold = (row, isFolded) => {
    folded[isFolded ? "add" : "delete"]((selected = row.key));
    show(...latest);
  };
  tree.onkeydown = (event) => {
    const [index, page] = [place(), Math.floor(tree.clientHeight / ROW)];
    const row = rows[index];
    const parent = () => rows.findLastIndex((other, at) => at < index && other.depth < row.depth);
    const act = {
      Home: () => select(0),
      End: () => select(Infinity),
      PageUp: () => select(index - page),
      PageDown: () => select(index + page),
      ArrowLeft: () => (row.folds && !folded.has(row.key) ? fold(row, true) : select(parent())),
      ArrowRight: () => row.folds && fold(row, false),
    }[event.key];
    if (act && row) act(event.preventDefault());
  };
  const heads = h(".heads", h("span.number", { title: "Steps are numbered in the order in which they end" }, "#"), h("span", "Step"), h("span.number.wide", "Tokens"), h("span.number", "Time"), total);
  const move = (by) => rows.length && (tree.focus({ preventScroll: true }), select(place() + by));
  return { element: h("section.card.steps", heads, tree), show, move };
}
