// The dashboard's pages. Each has a `node`, and a `refresh` that is called every second.

const JOBS_A_PAGE = 100;
const MOST_COMPARED = 8;
const INSPECTION = "inspect.html";

/** The server decides; this only hides the buttons that it would refuse. */
const mayChange = ({ user }) => session.caller.role === "admin" || (session.caller.role === "submitter" && session.caller.name === user);

function controls(job) {
  if (!mayChange(job)) return null;
  const offered = { running: ["Pause", "Cancel"], paused: ["Resume", "Cancel"], cancelled: ["Resume"], failed: ["Resume"] };
  return offered[job.state]?.map((verb) => h("button", { "data-action": "change", "data-verb": verb, "data-id": job.id }, verb));
}

const jobLink = (id, text = id) => h("a", { href: `#/jobs/${id}` }, String(text));

const JOB_COLUMNS = {
  id: ["ID", (job) => String(job.id), "number"],
  name: ["Name", (job) => jobLink(job.id, job.name), "name"],
  kind: ["Kind", (job) => job.kind, "wide"],
  user: ["User", (job) => job.user, "name wide"],
  state: ["State", (job) => [badge(stateOf(job)), h("div.muted", job.waiting || job.failure?.message)]],
  progress: ["Progress", (job) => h("span.progress", meter(job.done / job.total), `${Math.floor((100 * job.done) / job.total || 0)}%`), "fill"],
  test: ["Test", (job) => score(job.result?.test), "number"],
  control: ["Control", (job) => score(job.result?.control), "number wide"],
};

function jobsPage(before) {
  const [node, chosen] = [h("div"), new Set()];
  const { id, name, kind, user, state, progress, test, control } = JOB_COLUMNS;
  const choice = (job) => {
    const [checked, label] = [chosen.has(job.id), `Compare job ${job.id}`];
    const disabled = !checked && chosen.size >= MOST_COMPARED;
    return h("input", { type: "checkbox", checked, disabled, "aria-label": label, "data-action": "choose", "data-id": job.id });
  };
  const draw = (active, ended) => {
    const tasks = ["Tasks", (job) => [h("div", `${job.running_tasks} running`), h("div", `${job.queued_tasks} queued`)], "number wide"];
    const priority = ["Priority", (job) => String(job.priority), "number wide"];
    const submitted = ["Submitted", (job) => moment(job.submitted), "wide"];
    const past = ended.filter((job) => job.state !== "running");
    const queue = active.toSorted((a, b) => b.priority - a.priority || a.id - b.id);
    const none = (text) => h("p.muted", text);
    show(
      node,
      h("div.title", h("h1", "Jobs"), h("span.controls", chosen.size > 1
        ? h("a.button", { href: `#/compare/${[...chosen].join(",")}` }, `Compare ${chosen.size} jobs`)
        : h("span.muted", "Tick jobs to compare them"))),
      card("Running and waiting", queue.length
        ? table([["", choice], id, name, kind, user, priority, state, progress, tasks, ["", controls, "controls wide"]], queue)
        : none("No job is running. Start one with kshot submit.")),
      card("Stopped", past.length ? table([["", choice], id, name, kind, user, state, test, control, submitted], past) : none("None yet."),
        ended.length === JOBS_A_PAGE && h("p", h("a", { href: `#/before/${ended.at(-1).id}` }, "Older jobs"))),
    );
  };
  let lists = [[], []];
  actions.choose = ({ id }) => {
    if (!chosen.delete(+id)) chosen.add(+id);
    draw(...lists);
  };
  const refresh = async () => {
    const requests = [{ limit: 1000, running: true }, { limit: JOBS_A_PAGE, before: +before || 0 }];
    lists = await Promise.all(requests.map(async (request) => (await call("ListJobs", request)).jobs));
    draw(...lists);
  };
  return { node, refresh };
}

function jobPage(id) {
  const [view, curvesOf] = [new JobView(() => session.refresh()), curveLoader()];
  let [preview, previewed] = [null, null];
  const refresh = async () => {
    const { job, files } = await call("GetJob", { id: +id });
    const curves = await curvesOf(job, view.curves.range);
    const latest = JSON.stringify([job.state, curves.validated.at(-1)?.step]);
    if (latest !== previewed) [preview, previewed] = [(await call("GetPreview", { id: +id })).preview, latest];
    const button = (name) => h("button", { "data-action": "download", "data-id": id, "data-name": name }, name);
    const inspectable = files.includes(INSPECTION) || (job.state === "succeeded" && job.kind !== "embed" && mayChange(job));
    const inside = inspectable && h("a.button", { href: `#/inside/${job.id}` }, "Look inside");
    view.show({ job, curves, preview }, { controls: [controls(job), inside], files: files.length > 0 && card("Files", h("div.files", files.map(button))) });
  };
  return { node: view.node, refresh };
}

/** The page of `kshot inspect`, which the coordinator makes if the job has none. Its frame can run no script. */
function insidePage(id) {
  const node = h("div", h("p.muted", "Looking inside the model. The first time, this takes up to a minute."));
  const load = async () => {
    const { job, files } = await call("GetJob", { id: +id });
    if (!files.includes(INSPECTION)) await call("InspectJob", { id: +id });
    const page = await (await post("FetchOutputs", { id: +id, files: [INSPECTION] })).text();
    // The frame has this page's policy, which allows no styles but those of its own file and origin. It may run no script.
    const head = `<!doctype html><html data-theme="${document.documentElement.dataset.theme}"><link rel="stylesheet" href="dashboard.css">`;
    show(node, h("p", jobLink(job.id, `← ${job.name}`)), h("iframe", { sandbox: "allow-same-origin", title: `Inside ${job.name}`, srcdoc: head + page.slice(page.indexOf("<main")) }));
  };
  load().catch((error) => show(node, h("p.notice.bad", error.message)));
  return { node, refresh() {} };
}

function comparePage(list) {
  const [top, settings, curves, curvesOf] = [h("div"), h("div"), new Curves(() => session.refresh()), curveLoader()];
  const load = async (id) => {
    const { job } = await call("GetJob", { id: +id });
    return { job, curves: await curvesOf(job, curves.range) };
  };
  const refresh = async () => {
    const runs = await Promise.all(list.split(",").slice(0, MOST_COMPARED).map(load));
    const [jobs, { id, name, kind, state, test, control }] = [runs.map((run) => run.job), JOB_COLUMNS];
    const swatch = ["", (job) => h("span.swatch", { style: { background: `var(--line-${jobs.indexOf(job)})` } })];
    show(top, h("div.title", h("h1", "Comparison")), card("Jobs", table([swatch, id, name, kind, state, test, control], jobs)));
    curves.show(runs);

    const specs = jobs.map((job) => new Map(keysOf(job.spec)));
    const keys = [...new Set(specs.flatMap((spec) => [...spec.keys()]))];
    const differing = keys.filter((key) => key !== "name" && specs.some((spec) => spec.get(key) !== specs[0].get(key)));
    const columns = [["Key", (key) => h("code", key)], ...jobs.map((job, index) => [`Job ${job.id}`, (key) => specs[index].get(key), "name"])];
    show(settings, differing.length > 0 && card("Settings that differ", table(columns, differing)));
  };
  return { node: h("div", top, curves.node, settings), refresh };
}

function workersPage() {
  const node = h("div");
  const name = ["Name", (worker) => worker.name, "name"];
  const device = ["Device", (worker) => [
    `${worker.threads} ${worker.gpu ? "card" : "core"}${worker.threads === 1 ? "" : "s"}, ${(worker.memory_bytes / 2 ** 30).toFixed(0)} GiB`,
    h("div.muted.wide", worker.numeric_class),
  ]];
  const done = ["Done", (worker) => count(worker.completed), "number wide"];
  const failures = ["Failures", (worker) => [count(worker.failures), h("div.muted", worker.last_failure)], "name"];
  const connected = [
    name,
    ["State", (worker) => badge(worker.state)],
    device,
    ["Load", (worker) => h("span.progress", meter(worker.load), `${Math.round(100 * worker.load)}%`), "fill"],
    ["Jobs", (worker) => [...new Set(worker.jobs)].map((id) => [id < 2 ** 40 ? jobLink(id) : "predictions", " "]), "wide"],
    done,
    failures,
  ];
  const refresh = async () => {
    const { workers, lost } = await call("ListWorkers");
    show(
      node,
      h("div.title", h("h1", "Workers")),
      card(`${count(workers.length)} connected`, workers.length ? table(connected, workers) : h("p.muted", "Start one with kshot-worker.")),
      lost.length > 0 && card("Lost without draining", table([name, device, ["Lost", (worker) => moment(worker.left)], done, failures], lost)),
    );
  };
  return { node, refresh };
}

function signInPage(reason) {
  const input = h("input", { type: "password", id: "token", autocomplete: "current-password", required: true, pattern: "\\s*[!-~]+\\s*" });
  const form = h("form", h("label", { for: "token" }, "Token"), input, h("button", "Sign in"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    sessionStorage.token = input.value.trim();
    session.open();
  });
  const help = h("p.muted", "An admin makes one with kshot token create. It is kept until you close this tab.");
  return { node: card("Sign in", reason && h("p.notice.bad", reason), form, help), refresh() {} };
}
