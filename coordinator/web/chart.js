// A line chart, on uPlot.

class Chart {
  node = h("section.card.chart");
  #plot = null;
  #shape = null;
  #lines = [];

  /** `zoom` gets the range of x that is dragged over, or null on a double click. */
  constructor(title, { format = figure, x = "step", zoom, most = Infinity } = {}) {
    this.options = { format, x, zoom, most };
    this.node.setAttribute("aria-label", title);
    this.node.append(h("h2", title), (this.frame = h("div")));
    new ResizeObserver(() => this.#plot?.setSize(this.#size())).observe(this.frame);
    // A canvas does not follow the style sheet by itself.
    const repaint = () => (this.node.isConnected ? this.#plot?.redraw(false, true) : removeEventListener("theme", repaint));
    addEventListener("theme", repaint);
  }

  /** Each line has a `label`, a `colour` from 0, and `points` as `[x, y, half an interval]`. It may be `faint` or `dotted`. */
  show(lines) {
    this.#lines = lines.filter((line) => line.points.length);
    this.node.hidden = !this.#lines.length;
    if (this.node.hidden) return;
    const columns = ({ points, dotted }) => {
      const edge = (side) => points.map(([, y, half]) => y + side * half);
      return [points.map(([x]) => x), points.map(([, y]) => y), ...(dotted ? [edge(1), edge(-1)] : [])];
    };
    const data = uPlot.join(this.#lines.map(columns));
    const shape = JSON.stringify(this.#lines.map(({ label, colour }) => [label, colour]));
    if (shape === this.#shape) return this.#plot.setData(data);
    this.#plot?.destroy();
    [this.#shape, this.#plot] = [shape, new uPlot(this.#settings(), data, this.frame)];
  }

  #size() {
    return { width: this.frame.clientWidth || 300, height: 200 };
  }

  #settings() {
    const { format, x, zoom, most } = this.options;
    const paint = (name, opacity = "") => () => getComputedStyle(this.node).getPropertyValue(name).trim() + opacity;
    const [series, bands] = [[{ label: x, value: (_, step) => (step == null ? "" : count(step)) }], []];
    const unlisted = { class: "unlisted", spanGaps: true, points: { show: false } };
    for (const { label, colour, faint, dotted } of this.#lines) {
      const name = `--line-${colour % 8}`;
      const value = (_, y) => (y == null ? "" : format(y));
      const points = { show: (plot, index) => dotted && plot.data[index].filter((y) => y != null).length < 60, size: 6, fill: paint(name) };
      series.push(faint ? { ...unlisted, stroke: paint(name, "38") } : { label, value, points, spanGaps: true, width: 2, stroke: paint(name) });
      if (dotted) {
        series.push({ ...unlisted, stroke: "transparent" }, { ...unlisted, stroke: "transparent" });
        bands.push({ series: [series.length - 2, series.length - 1], fill: paint(name, "30") });
      }
    }
    const axis = { stroke: paint("--muted"), grid: { stroke: paint("--rule"), width: 1 }, ticks: { show: false }, font: "12px system-ui" };
    const range = (_, low, high) => {
      const [from, to] = uPlot.rangeNum(low, high, 0.1, true);
      return [from, Math.min(to, most)];
    };
    const select = (plot) => {
      const { left, width } = plot.select;
      if (width > 5) zoom?.([left, left + width].map((at) => Math.max(0, Math.round(plot.posToVal(at, "x")))));
      plot.setSelect({ width: 0, height: 0 }, false);
    };
    const whole = [1, 2, 5].flatMap((digit) => Array.from({ length: 10 }, (_, power) => digit * 10 ** power)).sort((a, b) => a - b);
    return {
      ...this.#size(),
      series,
      bands,
      scales: { x: { time: false }, y: { range } },
      axes: [{ ...axis, size: 28, space: 70, incrs: whole }, { ...axis, size: 56, values: (_, ticks) => ticks.map(format) }],
      cursor: { y: false, points: { show: false }, drag: { setScale: false }, bind: { dblclick: () => () => zoom?.(null) } },
      hooks: { setSelect: [select] },
    };
  }
}
