// One job in full, as both the dashboard and report.html show it.

class JobView {
  /** `zoomed` is called when the user wants other steps. */
  constructor(zoomed) {
    this.curves = new Curves(zoomed);
    this.rounds = new Chart("Accuracy by labels", { x: "labels", format: percent, most: 1 });
    [this.top, this.panels] = [h("div"), h("div.grid")];
    this.node = h("div", this.top, this.curves.node, this.rounds.node, this.panels);
  }

  /** `controls` go beside the title, and `files` among the panels. */
  show({ job, curves, preview }, { controls, files } = {}) {
    document.title = `${job.name} · kshot`;
    const steps = h("p.progress", meter(job.done / job.total), `${count(job.done)} of ${count(job.total)}`);
    show(
      this.top,
      h("div.title", h("h1", job.name), badge(stateOf(job)), h("span.muted", job.kind), h("span.controls", [controls])),
      job.state !== "succeeded" && steps,
      notices(job),
      headline(job, curves),
    );
    this.curves.show([{ job, curves }]);
    this.rounds.show(learningCurves(job.result?.few_label));
    const { few_label, groups, variants } = job.result ?? {};
    const panels = [scoresPanel(few_label), variantsPanel(variants), previewPanel(preview), timePanel(job, curves), groupsPanel(groups)];
    show(this.panels, panels, h("div", aboutPanel(job), files), specPanel(job.spec));
  }
}
