// The tabs of the chosen schedule or kernel, beside the list of them all.

import { code } from "./code.js";
import { html } from "./dom.js";
import { duration, giga, plural } from "./format.js";
import { kernelTab } from "./kernel.js";
import { unitList } from "./list.js";
import { passesTab } from "./passes.js";
import { ask, Problem } from "./server.js";
import { address, change, current, visit } from "./state.js";
import { stepsTab } from "./steps.js";

const codeTab = (field, missing) => async (_, unit) => {
  const functions = await ask("code", { unit: unit.id });
  const show = (each) => [
    functions.length > 1 && html("h2", {}, each.name),
    each[field] === null ? html("p", { class: "empty" }, missing) : code(each[field]),
  ];
  return { element: html("div", { class: "sheet" }, functions.map(show)) };
};

const tilesTab = (_, unit) => ({
  element: html("div", { class: "sheet" }, code(unit.usage.tiles)),
});

function tabsOf(unit) {
  const passes = unit.stages.length > 0 && { passes: passesTab };
  if (unit.name === "schedule") return { ...(!unit.error && { steps: stepsTab }), ...passes };
  if (unit.name !== "build") return { ...passes };
  if (unit.error) return { ...passes, fusion: kernelTab };
  return {
    fusion: kernelTab,
    ...passes,
    instructions: codeTab("instructions", "The backend wrote this function's source itself."),
    source: codeTab("source"),
    assembly: codeTab("assembly", "This backend's compiler gives no assembly."),
    ...(unit.usage?.tiles && { tiles: tilesTab }),
  };
}

function facts(unit) {
  const { runs, seconds, flops, nbytes } = unit;
  const all = [
    (unit.usage?.operations ?? []).join(", "),
    unit.template && `${unit.kernel_class} on ${unit.device}, by ${unit.template}`,
    unit.compiling > 0 && `${unit.name} took ${duration(unit.compiling)}`,
    runs > 0 && `${plural(runs, "run")} of ${duration(seconds / runs)}`,
    runs > 0 && `${giga(flops, seconds)} GFLOP/s`,
    runs > 0 && `${giga(nbytes, seconds)} GB/s`,
  ];
  return all.filter(Boolean).map((text) => html("span", { class: "fact" }, text));
}

/** Made once, so that the list keeps its scroll position and its filter the focus. */
let frame;

function makeFrame(units) {
  const [list, content] = [unitList(units), html("section")];
  return { element: html("div", { class: "compiler" }, list.element, content), list, content };
}

export async function compilerView(state, overview) {
  const { units } = overview;
  if (!units.length) {
    return { element: html("p", { class: "empty" }, "Nothing was compiled in this trace.") };
  }
  const first = units.find((unit) => unit.error) ?? units[0];
  const chosenIn = ({ unit = first.id }) => units.find(({ id }) => id === unit);
  const chosen = chosenIn(state);
  if (!chosen) throw new Problem("address");
  const unit = await ask("unit", { unit: chosen.id, place: state.place });
  const tabs = tabsOf(unit);
  const names = Object.keys(tabs);
  const name = names.includes(state.tab) ? state.tab : unit.error ? "passes" : names[0];
  const body = (await tabs[name]?.(state, unit, overview)) ?? {};

  frame ??= makeFrame(units);
  const { list, content } = frame;
  const addressOf = (tab) => address({ unit: unit.id, place: state.place, tab });
  const tabLink = (tab) =>
    html("a", { href: addressOf(tab), class: tab === name && "chosen" }, tab);
  const parts = [
    html("div", { class: "title" }, html("h1", {}, unit.title), facts(unit)),
    unit.error && html("pre", { class: "error" }, unit.error),
    html("nav", { class: "tabs" }, names.map(tabLink)),
    body.element,
  ];
  content.replaceChildren(...parts.filter(Boolean));

  function move(direction) {
    const next = list.neighbour(chosenIn(current()), direction);
    if (next) visit(address({ unit: next.id, tab: current().tab }));
  }
  const tabKeys = names.map((tab, at) => [at + 1, () => change({ tab, focus: null })]);
  return {
    element: frame.element,
    shown() {
      list.show(chosen);
      body.shown?.();
    },
    keys: {
      ...body.keys,
      ...Object.fromEntries(tabKeys),
      j: () => move(1),
      k: () => move(-1),
      "/": () => list.filter.focus(),
    },
  };
}
