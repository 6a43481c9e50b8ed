// Numbers, times and states in words.

const count = (number) => number.toLocaleString("en");

const percent = (fraction) => `${(100 * fraction).toFixed(1)}%`;

function figure(number) {
  const size = Math.abs(number);
  return size >= 1e6 || (size > 0 && size < 1e-3) ? number.toExponential(1) : count(size >= 100 ? Math.round(number) : +number.toPrecision(3));
}

function score(own) {
  if (!own) return "";
  if (own.squared_error != null) return `${figure(own.squared_error)} ± ${figure(own.ci95)}`;
  return own.ci95 == null ? percent(own.accuracy) : `${percent(own.accuracy)} ± ${(100 * own.ci95).toFixed(1)}`;
}

function duration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"]];
  const [size, unit] = units.find(([size]) => seconds >= (size > 1 ? 2 : 1) * size) ?? units.at(-1);
  return `${+(seconds / size).toFixed(seconds / size < 10 ? 1 : 0)} ${unit}`;
}

const moment = (seconds) => (seconds ? new Date(1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : "");

const badge = (state) => h(`span.badge.${state}`, state.replace("_", " "));

const stateOf = (job) => (job.waiting ? "waiting" : job.state);
