// Shows the view that the address names. A view gives its element, and the keys that it takes.

import { compilerView } from "./compiler.js";
import { html, tooltip } from "./dom.js";
import { age } from "./format.js";
import { noticesOf, problemOf } from "./notices.js";
import { rulesView } from "./rules.js";
import { ask, Problem } from "./server.js";
import { address, change, current, isWellFormed } from "./state.js";
import { timelineView } from "./timeline.js";

const VIEWS = { compiler: compilerView, timeline: timelineView, rules: rulesView };
const byId = (id) => document.getElementById(id);
const main = byId("main");
let keys = {};
let drawing = Promise.resolve();
let latest = 0;

function drawLinks() {
  const state = current();
  const chosen = state.view ?? "compiler";
  const link = (view) =>
    html("a", { href: address({ ...state, view }), class: view === chosen && "chosen" }, view);
  byId("views").replaceChildren(...Object.keys(VIEWS).map(link));
}

function drawHead(overview) {
  const started = overview.started && new Date(overview.started * 1000);
  byId("program").textContent = overview.program;
  byId("started").textContent = started ? `started ${age(started)}` : "";
  byId("started").title = started?.toLocaleString() ?? "";
  if (!byId("notices").firstChild) byId("notices").append(...noticesOf(overview));
}

async function viewOfAddress() {
  const overview = await ask("overview");
  // An address's numbers mean something else in another trace, which a reload may have brought.
  const trace = history.state?.trace ?? overview.identity;
  if (location.hash && trace !== overview.identity) throw new Problem("replaced");
  if (history.state?.trace !== overview.identity) {
    history.replaceState({ trace: overview.identity }, "");
  }
  drawHead(overview);
  const state = current();
  const name = state.view ?? "compiler";
  if (!isWellFormed() || !Object.hasOwn(VIEWS, name)) throw new Problem("address");
  return VIEWS[name](state, overview);
}

async function draw() {
  drawLinks();
  const view = await viewOfAddress().catch((error) => ({ element: problemOf(error, redraw) }));
  if (main.firstChild !== view.element) main.replaceChildren(view.element);
  keys = view.keys ?? {};
  view.shown?.();
  tooltip(null);
}

/** One drawing runs at a time, and those that a held key has made stale are skipped. */
function redraw() {
  const turn = ++latest;
  delete main.dataset.shown;
  drawing = drawing.then(async () => {
    if (turn === latest) await draw().catch(reportError);
    if (turn === latest) main.dataset.shown = location.hash;
  });
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.type === "search") return;
  const view = Object.keys(VIEWS).find((name) => name[0] === event.key);
  const action = view ? () => change({ view }) : keys[event.key];
  if (event.key === "?") byId("keys").togglePopover();
  if (!action) return;
  event.preventDefault();
  action();
});
addEventListener("remembered", () => {
  drawLinks();
  if ("shown" in main.dataset) main.dataset.shown = location.hash;
});
addEventListener("hashchange", redraw);
redraw();
