// The parts of a job's page. Each gives nothing for a job that has no such part.

const tile = (name, value, note) => value && h("div.tile", h("span.muted", name), h("strong", value), note && h("span.muted", note));

function headline(job, curves) {
  const { test, control, control_kind, validation, train, embedding, few_label, calibration, sparsity } = job.result ?? {};
  const latest = validation ?? curves.validated.at(-1)?.validated;
  const recent = curves.trained.slice(-20).map(({ trained }) => trained).filter((own) => own.episodes && own.seconds);
  const pace = train?.episodes_per_second ?? (recent.length && (recent.length * recent[0].episodes) / recent.reduce((sum, own) => sum + own.seconds, 0));
  const squared = (own) => (own?.squared_error == null ? "" : ", squared error");
  const controls = { untrained: "the untrained weights", centroid: "the nearest centroid", average: "the members' plain average" };
  const tiles = [
    tile(`Test${squared(test)}`, score(test), few_label ? few_label.method : test && `${count(test.episodes)} held-out episodes`),
    tile(`Control${squared(control)}`, score(control), few_label?.control ?? controls[control_kind]),
    tile(`${validation ? "Best" : "Latest"} validation${squared(latest)}`, score(latest), latest && `after ${count(latest.update)} updates`),
    tile("Calibration error", calibration && percent(calibration.error), calibration && `${percent(calibration.uncalibrated_error)} uncalibrated`),
    tile("Log-likelihood", calibration && figure(calibration.log_likelihood), calibration?.band && `a 95% band of ± ${figure(calibration.band)}`),
    tile("Pruned", sparsity && percent(sparsity.share), sparsity && `of the ${sparsity.of_weights ? "weights" : "units"}`),
    tile("Episodes a second", pace && figure(pace), train && `${count(train.updates)} updates in ${duration(train.seconds)}`),
    tile("Embedded", embedding && `${count(embedding.rows)} images`, embedding && `${count(embedding.width)} features each`),
  ].filter(Boolean);
  return tiles.length > 0 && h("div.tiles", tiles);
}

function notices({ waiting, failure, result }) {
  const { train, pretraining, few_label } = result ?? {};
  return [
    failure && h("p.notice.bad", `Failed: ${failure.message}`),
    [
      waiting && `Waiting: ${waiting}.`,
      train?.skipped_updates && `${count(train.skipped_updates)} updates were skipped, because their gradients were not finite.`,
      pretraining?.may_have_seen_test_classes && "The pre-trained model may have seen the test classes.",
      few_label?.loses && "The method does not beat its control here.",
      few_label?.unknown && `No path in the graph joins ${count(few_label.unknown)} rows to a label.`,
      few_label?.coverage?.timed_out && "Time ran out while choosing, so another machine may choose otherwise.",
      few_label?.to_label && `Fill in ${few_label.to_label}, and run the job again.`,
    ].filter(Boolean).map((text) => h("p.notice", text)),
  ];
}

const PHASES = {
  compute: "Computing",
  evaluation: "Waiting for an evaluation",
  step: "Sampling and the optimiser",
  transfer: "Sending orders and results",
  fetch: "Fetching weights and data",
  queue: "Waiting for a worker",
  storage: "Waiting for storage",
};

function timePanel({ time, done }, curves) {
  const total = Object.values(time ?? {}).reduce((sum, seconds) => sum + seconds, 0);
  const updates = curves.trained.some(({ trained }) => trained.episodes) && done;
  const columns = [
    ["", (phase) => PHASES[phase]],
    ["", (phase) => meter(time[phase] / total), "fill"],
    ["Share", (phase) => percent(time[phase] / total), "number"],
    [updates ? "A step" : "In all", (phase) => duration(time[phase] / (updates || 1)), "number"],
  ];
  return total > 0 && card("Where the time goes", table(columns, Object.keys(PHASES)));
}

function groupsPanel(groups = []) {
  const columns = [
    ["Group", (group) => group.name, "name"],
    ["", (group) => interval(group), "fill"],
    ["Accuracy", score, "number"],
    ["Queries", (group) => count(group.queries), "number wide"],
  ];
  const worstFirst = groups.toSorted((a, b) => a.accuracy - b.accuracy);
  return groups.length > 1 && card("Test accuracy by held-out group", h("div.tall", table(columns, worstFirst)));
}

function variantsPanel(variants = []) {
  const columns = [["", (own) => own.name, "name"], ["", (own) => interval(own.score), "fill"], ["Test", (own) => score(own.score), "number"]];
  return variants.length > 0 && card("The same weights, used otherwise", table(columns, variants));
}

function previewPanel(preview) {
  if (!preview?.classes.length) return null;
  const picture = ({ png }, alt) => (png ? h("img", { src: `data:image/png;base64,${png}`, alt }) : h("span.vector", "vector"));
  // A name has no room under a picture.
  const letter = (name) => "ABCDEFGHIJ"[preview.classes.findIndex((own) => own.name === name)] ?? "other";
  const query = (image) => {
    const said = image.predicted == null ? "no answer" : `${image.predicted}, ${percent(image.confidence)} sure`;
    const caption = image.right ? `✓ ${Math.round(100 * image.confidence)}%` : `✗ ${image.predicted == null ? "none" : letter(image.predicted)}`;
    return h(`figure.${image.right ? "right" : "wrong"}`, { title: said }, picture(image, `A query: ${said}`), h("figcaption", caption));
  };
  const columns = [
    ["Class", (own) => [h("span.muted", letter(own.name)), " ", own.name], "name"],
    ["Support", (own) => h("div.images", own.support.map((image) => h("figure", picture(image, own.name))))],
    ["Queries, as predicted", (own) => h("div.images", own.queries.map(query))],
  ];
  const title = `A ${preview.test ? "test" : "validation"} episode after ${count(preview.update)} updates`;
  return card(title, table(columns, preview.classes));
}

function scoresPanel(summary) {
  const gain = ({ method, control, gain_ci95 }) => {
    const accuracy = method.accuracy - control.accuracy;
    return (accuracy < 0 ? "" : "+") + score({ accuracy, ci95: gain_ci95 });
  };
  const columns = [
    ["", (line) => line.name, "name"],
    ["", (line) => [interval(line.method), interval(line.control, "control")], "fill wide"],
    [h("span.model", summary?.method), (line) => score(line.method), "number"],
    [h("span.control", "Control"), (line) => score(line.control), "number"],
    ["Gain", gain, "number"],
  ];
  return summary?.lines.length > 0 && card("Scores", h("div.tall", table(columns, summary.lines)));
}

/** The lines of an active-learning job, whose names are counts of labels. */
function learningCurves(summary) {
  const rounds = (summary?.lines ?? []).filter((line) => /^\d+ labels$/.test(line.name));
  const points = (side) => rounds.map((line) => [parseInt(line.name), line[side].accuracy, line[side].ci95]).sort(([a], [b]) => a - b);
  return ["method", "control"].map((side, colour) => ({ label: summary?.[side], colour, points: points(side), dotted: true }));
}

function aboutPanel(job) {
  const { protocol, few_label, pretraining, numeric_classes, weights_sha256 } = job.result ?? {};
  const { source, synthetic, images, classes, digest } = job.data ?? {};
  const { radius, lower_bound } = few_label?.coverage ?? {};
  return card("About", facts([
    ["Data", source && [source, synthetic && " (synthetic)", images > 0 && `, ${count(images)} items`]],
    ["Classes", classes && `${count(classes.train)} train, ${count(classes.val)} val, ${count(classes.test)} test`],
    ["Protocol", few_label?.protocol ?? (protocol && `${protocol.ways}-way ${protocol.shots}-shot, ${protocol.queries} queries a class, ${protocol.normalization}`)],
    ["Features", few_label?.features ?? pretraining?.source],
    ["Radius", radius && `${figure(radius)}, and at least ${figure(lower_bound)} for any choice`],
    ["Submitted", [moment(job.submitted), job.user && ` by ${job.user}`]],
    ["Computed on", numeric_classes?.join("; ")],
    ["Data digest", digest && h("code", digest)],
    ["Weights", weights_sha256 && h("code", weights_sha256)],
  ]));
}

/** Each dotted key of a spec, with its value as text. */
function keysOf(value, name = "") {
  if (value?.constructor !== Object || !Object.keys(value).length) return [[name, JSON.stringify(value)]];
  return Object.entries(value).flatMap(([key, inner]) => keysOf(inner, name ? `${name}.${key}` : key));
}

const specPanel = (spec) => card("Settings", h("pre.tall", keysOf(spec).map(([key, value]) => `${key} = ${value}\n`)));
