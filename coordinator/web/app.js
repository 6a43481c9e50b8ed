// The dashboard: who is signed in, which page is open, and keeping it fresh.

const REFRESH_MILLISECONDS = 1000;
const PAGES = { before: jobsPage, jobs: jobPage, inside: insidePage, compare: comparePage, workers: workersPage };

const banner = h("div", { role: "status" });

const session = {
  caller: null,
  page: null,
  timer: null,
  refreshing: Promise.resolve(),

  /** Shows the page that the address names. */
  open() {
    // `kshot run` prints such a link. A fragment is sent to no server, and this takes it out of the address bar.
    const given = location.hash.match(/^#token=([!-~]+)$/);
    if (given) [sessionStorage.token, this.caller] = [given[1], null];
    if (given) history.replaceState(null, "", "#/");
    const [, name, argument] = location.hash.split("/");
    document.title = "kshot";
    if (!sessionStorage.token) return this.signOut();
    this.place(Object.hasOwn(PAGES, name) ? PAGES[name](argument ?? "") : jobsPage());
    this.refresh();
  },

  signOut(reason) {
    sessionStorage.removeItem("token");
    this.caller = null;
    this.place(signInPage(reason));
  },

  place(page) {
    this.page = page;
    show(banner);
    document.querySelector("main").replaceChildren(banner, page.node);
    this.drawHeader();
  },

  drawHeader() {
    const link = (href, text, current) => h("a", { href, "aria-current": current && "page" }, text);
    const onWorkers = location.hash === "#/workers";
    const who = this.caller && [h("span.muted.wide", `${this.caller.name} (${this.caller.role})`), h("button.plain", { "data-action": "signOut" }, "Sign out")];
    const links = this.caller && h("nav", link("#/", "Jobs", !onWorkers), link("#/workers", "Workers", onWorkers));
    show(document.querySelector("header"), h("span.brand", "kshot"), links, h("span.controls", [who], themeButton()));
  },

  /** One at a time, so that a slow coordinator gets fewer calls and never more. */
  refresh() {
    this.refreshing = this.refreshing.then(async () => {
      clearTimeout(this.timer);
      if (!sessionStorage.token) return;
      try {
        if (!this.caller) {
          this.caller = (await call("GetCaller")).token;
          this.drawHeader();
        }
        await this.page.refresh();
        show(banner);
      } catch (error) {
        if (error.status === 401 || (error.status === 403 && !this.caller)) return this.signOut(error.message);
        if (!(error instanceof Refusal)) console.error(error);
        show(banner, h("p.notice.bad", error instanceof Refusal ? error.message : "The coordinator does not answer. A run that has finished leaves report.html in its folder."));
      }
      if (!document.hidden) this.timer = setTimeout(() => this.refresh(), REFRESH_MILLISECONDS);
    });
  },
};

const attempt = (work) => work.catch((error) => alert(error.message)).then(() => session.refresh());

Object.assign(actions, {
  signOut: () => session.signOut(),
  download: ({ id, name }) => attempt(download(+id, name)),
  change({ verb, id }) {
    if (verb !== "Cancel" || confirm(`Cancel job ${id}? It can be resumed from its checkpoint.`)) attempt(call(`${verb}Job`, { id: +id }));
  },
});

addEventListener("hashchange", () => session.open());
document.addEventListener("visibilitychange", () => document.hidden || session.refresh());
session.open();
