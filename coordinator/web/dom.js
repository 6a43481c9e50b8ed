// Building the page. Text only ever becomes a text node or an attribute's value, so no name can become markup.

/** `h("td.number", {title}, children...)`. Attributes and children that are null, undefined or false are left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  const present = (value) => value != null && value !== false;
  if (classes.length) node.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name === "style") Object.entries(value).forEach(([key, own]) => node.style.setProperty(key, own));
      else if (present(value)) node.setAttribute(name, value === true ? "" : value);
    }
  }
  node.append(...children.flat(Infinity).filter(present));
  return node;
}

/** Gives `parent` these children, changing only what differs, so that focus, selection and a click under way survive. */
function show(parent, ...children) {
  patch(parent, h("div", ...children));
}

function patch(parent, wanted) {
  const fresh = [...wanted.childNodes];
  fresh.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) return parent.append(node);
    if (old.isEqualNode(node)) return;
    if (old.nodeName !== node.nodeName || !(node instanceof Element)) return old.replaceWith(node);
    for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of node.attributes) {
      // The page's policy forbids a style attribute, but not the same through the object.
      if (name === "style") old.style.cssText = value;
      else old.setAttribute(name, value);
    }
    if (old.type === "checkbox") old.checked = node.checked;
    patch(old, node);
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

/** What an element with `data-action="NAME"` does when it is clicked. Each gets that element's `dataset`. */
const actions = { theme: () => setTheme(document.documentElement.dataset.theme !== "dark") };

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  dispatchEvent(new Event("theme"));
}

addEventListener("click", (event) => {
  const data = event.target.closest("[data-action]")?.dataset;
  if (data) actions[data.action](data);
});
const system = matchMedia("(prefers-color-scheme: dark)");
system.addEventListener("change", () => setTheme(system.matches));
setTheme(system.matches);

const themeButton = () => h("button.plain", { "data-action": "theme", "aria-label": "Switch between light and dark" }, "◐");

const card = (title, ...children) => h("section.card", { "aria-label": title }, h("h2", title), children);

/** Each column is `[heading, cell of a row, classes]`. One of the class `wide` is left out on a small screen. */
function table(columns, rows) {
  const cell = (tag, classes, content) => h([tag, ...(classes?.split(" ") ?? [])].join("."), [content]);
  const head = h("tr", columns.map(([heading, , classes]) => cell("th", classes, heading)));
  const body = rows.map((row) => h("tr", columns.map(([, of, classes]) => cell("td", classes, of(row)))));
  return h("div.scroll", h("table", h("thead", head), h("tbody", body)));
}

/** Pairs of a name and a value. Those with no value are left out. */
const facts = (pairs) => h("dl", pairs.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", [value])]));

const share = (fraction) => `${(100 * Math.min(Math.max(fraction, 0), 1)).toFixed(2)}%`;

const meter = (fraction) => h("span.meter", h("span", { style: { width: share(fraction || 0) } }));

/** A score on a scale from 0 to 1, with its interval. */
function interval({ accuracy, ci95 = 0 }, kind = "model") {
  const [left, right] = [share(accuracy - ci95), share(1 - accuracy - ci95)];
  return h(`span.interval.${kind}`, h("span", { style: { left, right } }), h("i", { style: { left: share(accuracy) } }));
}
