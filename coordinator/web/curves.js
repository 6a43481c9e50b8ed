// The charts of one job, or of several laid over each other.

class Curves {
  /** The steps that the user has zoomed in on, or null. */
  range = null;

  /** `changed` is called when the range has. */
  constructor(changed) {
    const zoom = (range) => {
      this.range = range;
      changed();
    };
    actions.unzoom = () => zoom(null);
    this.charts = {
      loss: new Chart("Loss", { zoom }),
      accuracy: new Chart("Accuracy, with 95% intervals", { zoom, format: (y) => `${+(100 * y).toFixed(1)}%`, most: 1 }),
      pace: new Chart("Episodes a second", { zoom }),
      gradient_norm: new Chart("Gradient norm", { zoom }),
    };
    this.hint = h("p.muted.hint");
    this.node = h("div", h("div.grid", Object.values(this.charts).map((chart) => chart.node)), this.hint);
  }

  /** Each run has its `job` and what `GetCurves` gave. */
  show(runs) {
    const [first, last] = this.range ?? [0, Infinity];
    const inRange = (events) => events.filter(({ step }) => first <= step && step <= last);
    const alone = runs.length === 1;
    for (const [measure, chart] of Object.entries(this.charts)) {
      chart.show(runs.flatMap(({ job, curves }, index) => {
        const line = (label, colour, own) => (alone ? { label, colour, ...own } : { label: `${job.id} ${job.name}`, colour: index, ...own });
        const training = (label, colour, pretraining) => {
          const events = inRange(curves.trained).filter(({ trained }) => trained.pretraining === pretraining);
          const points = events.map(({ step, trained }) => [step, measureOf(trained, measure)]).filter(([, y]) => y != null);
          return [alone && line("", colour, { points, faint: true }), line(label, colour, { points: smoothed(points) })];
        };
        const scored = { loss: "squared_error", accuracy: "accuracy" }[measure];
        const points = inRange(curves.validated).map(({ step, validated }) => [step, validated[scored], validated.ci95]).filter(([, y]) => y != null);
        const validation = line("validation", 1, { points, dotted: true });
        if (alone) return [...training("pre-training", 2, true), ...training("training", 0, false), validation];
        return points.length ? [validation] : training("", 0, false).filter(Boolean);
      }));
    }
    const drawn = Object.values(this.charts).some((chart) => !chart.node.hidden);
    const back = h("button", { "data-action": "unzoom" }, "Show all steps");
    show(this.hint, this.range ? back : drawn && "Drag across a chart to zoom in.", !alone && drawn && " Lines with dots are validations.");
  }
}

function measureOf(trained, measure) {
  if (measure !== "pace") return trained[measure];
  return trained.episodes && trained.seconds ? trained.episodes / trained.seconds : null;
}

/** A centred moving average over a twenty-fifth of the points. */
function smoothed(points) {
  const reach = Math.floor(points.length / 50);
  return points.map(([x], index) => {
    const near = points.slice(Math.max(0, index - reach), index + reach + 1);
    return [x, near.reduce((sum, [, y]) => sum + y, 0) / near.length];
  });
}
