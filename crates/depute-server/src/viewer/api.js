
// The run API.

const base = `${location.origin}${location.pathname.replace(/\/$/, "")}/v1/`;
let signingIn;

async function request(path, options = {}) {
  const token = sessionStorage.token;
  const headers = { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) };
  const response = await fetch(base + path, { ...options, headers });
  if (response.status === 401) {
    if (token === sessionStorage.token) await (signingIn ??= signIn());
    return request(path, options);
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function signIn() {
  const input = h("input", { type: "password", required: true, autofocus: true, pattern: "\\s*[!-~]+\\s*" });
  const title = sessionStorage.token ? "That token was refused" : "This server needs its token";
  const keep = async () => (sessionStorage.token = input.value.trim());
  const dialog = openDialog(title, h("label", "DEPUTE_TOKEN", input), "Sign in", keep);
  return new Promise((done) => dialog.addEventListener("close", () => done((signingIn = null))));
}

/** Numbers that JavaScript would round keep their digits, since an argument may be an account. */
function exactly(key, value, context) {
  const isLong = typeof value === "number" && key !== "cost" && context?.source.length > 15;
  return isLong && `${value}` !== context.source ? JSON.rawJSON(context.source) : value;
}

async function get(path, signal) {
  return JSON.parse(await (await request(path, { signal })).text(), exactly);
}

async function post(path, body = {}) {
  return (await request(path, { method: "POST", body: JSON.stringify(body) })).json();
}

async function* events(run, signal) {
  const { body } = await request(`runs/${run}/events?after=latest`, { signal });
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; reader && !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice(5)));
  }
}

/** Does `work` now and then until the page is left. The function returned brings the next time forward. */
function repeat(signal, pause, work) {
  let wake, isUrged;
  (async () => {
    while (!signal.aborted) {
      const began = performance.now();
      isUrged = false;
      await work().then(
        () => report(null),
        (error) => signal.aborted || report(error),
      );
      // A large run is fetched less often, which keeps the page and the server responsive.
      await sleep(Math.min(2 * (performance.now() - began), 2000));
      do if (!isUrged) await Promise.race([sleep(pause), new Promise((done) => (wake = done))]);
      while (document.hidden && !isUrged);
    }
  })();
  return () => {
    isUrged = true;
    wake?.();
  };
}

function report(error) {
  const text = error instanceof TypeError ? "The server cannot be reached" : error?.message;
  Object.assign(byId("trouble"), { hidden: !error, textContent: text ?? "" });
}

/** Keeps `show(run, drafts)` up to date. `drafts` holds each frame's unfinished reply. */
function watchRun(id, signal, show) {
  const drafts = new Map();
  let run, isFollowing, frame;
  const redraw = () => (frame ??= requestAnimationFrame(() => ((frame = null), signal.aborted || show(run, drafts))));
  const follow = async () => {
    isFollowing = true;
    for await (const event of events(id, signal)) {
      if (event.type === "text_delta") drafts.set(event.frame, (drafts.get(event.frame) ?? "") + event.text);
      else if (event.type === "text_reset" || event.type === "model_reply") drafts.delete(event.frame);
      if (event.type.endsWith("_delta")) redraw();
      else refresh();
    }
  };
  const refresh = repeat(signal, 1500, async () => {
    // A run at rest changes only if somebody resumes it, which the list shows at little cost.
    if (run && run.status !== "running") {
      if (run.status === "done") return;
      const [latest] = (await get(`runs?run=${id}`, signal)).runs;
      if (latest?.updated_at === run.updated_at && latest.status === run.status) return;
    }
    run = await get(`runs/${id}?brief=true`, signal);
    run.fetched = performance.now();
    if (run.status === "running" && !isFollowing) {
      drafts.clear();
      follow().catch(() => {}).finally(() => refresh((isFollowing = false)));
    }
    if (run.status !== "running") drafts.clear();
    redraw();
  });
  return refresh;
}
