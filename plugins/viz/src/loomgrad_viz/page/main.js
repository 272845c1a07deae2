// Shows the view that the address names. A view gives its element, and the keys that it takes.

import { compilerView } from "./compiler.js";
import { html, tooltip } from "./dom.js";
import { rulesView } from "./rules.js";
import { address, ask, change, current } from "./state.js";
import { timelineView } from "./timeline.js";

const VIEWS = { compiler: compilerView, timeline: timelineView, rules: rulesView };
const main = document.getElementById("main");
let keys = {};
let drawing = Promise.resolve();

async function draw() {
  const state = current();
  const name = Object.hasOwn(VIEWS, state.view) ? state.view : "compiler";
  const link = (view) =>
    html("a", { href: address({ ...state, view }), class: view === name && "chosen" }, view);
  document.getElementById("views").replaceChildren(...Object.keys(VIEWS).map(link));
  try {
    const overview = await ask("overview");
    document.getElementById("program").textContent = overview.program;
    const view = await VIEWS[name](state, overview);
    if (main.firstChild !== view.element) main.replaceChildren(view.element);
    view.shown?.();
    keys = view.keys ?? {};
  } catch (error) {
    main.replaceChildren(html("p", { class: "error" }, `This cannot be shown: ${error.message}`));
  }
  tooltip(null);
}

/** One drawing runs at a time, and those that a held key has made stale are skipped. */
function redraw() {
  const wanted = location.hash;
  drawing = drawing.then(async () => {
    if (wanted !== location.hash) return;
    await draw();
    main.dataset.shown = wanted;
  });
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.type === "search") return;
  const view = Object.keys(VIEWS).find((name) => name[0] === event.key);
  const action = view ? () => change({ view }) : keys[event.key];
  if (event.key === "?") document.getElementById("keys").togglePopover();
  if (!action) return;
  event.preventDefault();
  action();
});
addEventListener("hashchange", redraw);
redraw();
