// Calling `JobService`. The token stays in this tab and travels in a header, so no other site's request carries it.

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function post(method, request) {
  const headers = { authorization: `Bearer ${sessionStorage.token}`, "content-type": "application/json" };
  const response = await fetch(`api/${method}`, { method: "POST", headers, body: JSON.stringify(request) });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response;
}

const call = async (method, request = {}) => (await post(method, request)).json();

/** A file is saved and never shown, so nothing in it runs as this page. */
async function download(id, name) {
  const href = URL.createObjectURL(await (await post("FetchOutputs", { id, files: [name] })).blob());
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Curves are asked for again only once the job or the range has changed. */
function curveLoader() {
  const known = new Map();
  return async (job, range) => {
    const request = { id: job.id, ...(range && { first: range[0], last: range[1] }) };
    // A validation can come while no step does, but the job's time then moves on.
    const key = JSON.stringify([request, job.done, job.time]);
    if (known.get(job.id)?.key !== key) known.set(job.id, { key, curves: await call("GetCurves", request) });
    return known.get(job.id).curves;
  };
}
