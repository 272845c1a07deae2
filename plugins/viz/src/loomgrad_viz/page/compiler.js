// The list of schedules and kernels, and the tabs of the chosen one.

import { code } from "./code.js";
import { bar, html } from "./dom.js";
import { duration, giga, plural } from "./format.js";
import { passesTab } from "./passes.js";
import { address, ask, change, current } from "./state.js";
import { kernelTab, stepsTab } from "./summaries.js";

const codeTab = (field, missing) => async (_, unit) => {
  const functions = await ask("code", { unit: unit.id });
  const show = (each) => [
    functions.length > 1 && html("h2", {}, each.name),
    each[field] === null ? html("p", { class: "empty" }, missing) : code(each[field]),
  ];
  return { element: html("div", { class: "sheet" }, functions.map(show)) };
};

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
  };
}

function facts(unit) {
  const { runs, seconds, flops, nbytes } = unit;
  const all = [
    unit.template && `${unit.kernel_class} on ${unit.device}, by ${unit.template}`,
    unit.compiling > 0 && `${unit.name} took ${duration(unit.compiling)}`,
    runs > 0 && `${plural(runs, "run")} of ${duration(seconds / runs)}`,
    runs > 0 && `${giga(flops, seconds)} GFLOP/s`,
    runs > 0 && `${giga(nbytes, seconds)} GB/s`,
  ];
  return all.filter(Boolean).map((text) => html("span", { class: "fact" }, text));
}

/** Made once, so that the list keeps its scroll position and its filter. */
function makeFrame(units) {
  const longest = units.reduce((most, unit) => Math.max(most, unit.seconds), 0);
  const link = (unit) =>
    html(
      "a",
      { class: `${unit.name} ${unit.error ? "failed" : ""}`, title: unit.template || null },
      html("span", {}, unit.title),
      unit.runs > 0 && [html("small", {}, duration(unit.seconds)), bar(unit.seconds / longest)],
    );
  const links = new Map(units.map((unit) => [unit, link(unit)]));
  const filter = html("input", {
    type: "search",
    placeholder: "Filter by name or template  ( / )",
    oninput() {
      const wanted = filter.value.toLowerCase();
      links.forEach((each, unit) => {
        each.hidden = !`${unit.title} ${unit.template}`.toLowerCase().includes(wanted);
      });
    },
    onkeydown: ({ key }) => (key === "Enter" || key === "Escape") && filter.blur(),
  });
  const content = html("section");
  const list = html("aside", {}, filter, html("nav", { id: "units" }, [...links.values()]));
  return { element: html("div", { class: "compiler" }, list, content), links, filter, content };
}

let frame;

export async function compilerView(state, { units }) {
  if (!units.length) {
    return { element: html("p", { class: "empty" }, "Nothing was compiled in this trace.") };
  }
  const first = units.find((unit) => unit.error) ?? units[0];
  const chosenIn = ({ unit }) => units.find(({ id }) => id === unit) ?? first;
  const chosen = chosenIn(state);
  const unit = await ask("unit", { unit: chosen.id });
  const tabs = tabsOf(unit);
  const names = Object.keys(tabs);
  const name = names.includes(state.tab) ? state.tab : unit.error ? "passes" : names[0];
  const body = (await tabs[name]?.(state, unit)) ?? {};

  frame ??= makeFrame(units);
  const { links, content } = frame;
  links.forEach((link, each) => {
    link.href = address({ unit: each.id, tab: state.tab });
    link.classList.toggle("chosen", each === chosen);
  });
  const tabLink = (tab) =>
    html("a", { href: address({ unit: unit.id, tab }), class: tab === name && "chosen" }, tab);
  const parts = [
    html("div", { class: "title" }, html("h1", {}, unit.title), facts(unit)),
    unit.error && html("pre", { class: "error" }, unit.error),
    html("nav", { class: "tabs" }, names.map(tabLink)),
    body.element,
  ];
  content.replaceChildren(...parts.filter(Boolean));

  const open = (href) => href && location.replace(href);
  function neighbour(direction) {
    const now = chosenIn(current());
    const listed = units.filter((each) => each === now || !links.get(each).hidden);
    open(links.get(listed[listed.indexOf(now) + direction])?.href);
  }
  const tabKeys = names.map((tab, at) => [at + 1, () => change({ tab, focus: null })]);
  return {
    element: frame.element,
    shown() {
      links.get(chosen).scrollIntoView({ block: "nearest" });
      body.shown?.();
    },
    keys: {
      ...body.keys,
      ...Object.fromEntries(tabKeys),
      j: () => neighbour(1),
      k: () => neighbour(-1),
      "/": () => frame.filter.focus(),
    },
  };
}
