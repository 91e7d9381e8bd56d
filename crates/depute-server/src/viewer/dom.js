// Elements and formats. Text only ever enters the page as text nodes.

/** `h("a.quiet", {href}, "text")`. Children that are null or false are left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (name === "style") Object.assign(element.style, value);
    else element[name] = value;
  }
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const byId = (id) => document.getElementById(id);
const sleep = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));
const badge = (status) => h(`span.status.${status}`, status);
const tokens = (usage) => (usage.input_tokens + usage.output_tokens).toLocaleString("en");
const dollars = ({ cost }) => (!cost ? "–" : cost < 0.0001 ? "<$0.0001" : `$${cost.toFixed(cost < 1 ? 4 : 2)}`);

function duration(milliseconds) {
  const seconds = milliseconds / 1000;
  if (seconds < 1) return `${Math.round(milliseconds)} ms`;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${(seconds / 60).toFixed(1)} min`;
}

function moment(time) {
  const isToday = new Date(time).toDateString() === new Date().toDateString();
  const day = isToday ? {} : { month: "short", day: "numeric" };
  return new Date(time).toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit" });
}

/** Characters that hide or reorder text are spelt out, since a person approves what they see. */
function pretty(value) {
  const spelt = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return JSON.stringify(value, null, 2).replace(/[\p{Cf}\u007f-\u009f\u2028\u2029]/gu, spelt);
}

function facts(pairs) {
  const given = Object.entries(pairs).filter(([, value]) => value);
  return h("dl.facts", given.map(([name, value]) => h("", h("dt", name), h("dd", value))));
}

/** A handler that disables its form or button while it works, and shows what went wrong. */
function acting(complaint, act) {
  return async (event) => {
    event.preventDefault();
    const { currentTarget } = event;
    const buttons = currentTarget.elements ?? [currentTarget];
    const disable = (disabled) => [...buttons].forEach((b) => b.matches("button") && (b.disabled = disabled));
    disable(true);
    complaint.textContent = "";
    await act(event).catch((error) => (complaint.textContent = error.message));
    disable(false);
  };
}

/** Opens a form over the page. It closes once `submit` has succeeded. */
function openDialog(title, body, action, submit = async () => {}) {
  const complaint = h("p.error", { role: "alert" });
  const onsubmit = acting(complaint, () => submit().then(() => dialog.close()));
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Close");
  const buttons = h(".line", h("span.grow"), cancel, action && h("button.main", action));
  const form = h("form.stack", { onsubmit }, h("h2", title), body, complaint, buttons);
  const dialog = h("dialog", { ariaLabel: title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
