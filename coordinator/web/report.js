// report.html, which carries its data.

const data = JSON.parse(document.getElementById("data").textContent);
const view = new JobView(() => view.show(data));
show(document.querySelector("header"), h("span.brand", "kshot"), h("span.muted", data.job.result.kshot_version), h("span.controls", themeButton()));
document.querySelector("main").replaceChildren(view.node);
view.show(data);
