// What a kernel computes and why it ends where it does, and the steps of a schedule.

import { html, table } from "./dom.js";
import { duration, place, plural, whole } from "./format.js";
import { controlling, graphPane } from "./graph.js";
import { address, ask, change } from "./state.js";

const NODES = 60;

const section = (title, items) => items.length > 0 && [html("h2", {}, title), items];
const item = (first, second) => html("p", {}, first, html("small", {}, second));
const valueOf = ({ op, type, reason }) => item(html("code", {}, `${op} ${type}`), reason);

function lineOf(line) {
  const where = `${line.gradient ? "gradient of " : ""}${place(line)} in ${line.function}`;
  return item(html("code", { class: "line", title: line.file }, line.text), where);
}

export async function kernelTab(state, unit) {
  const launch = ([name, groups, threads]) =>
    item(html("code", {}, name), `${plural(groups, "group")} of ${plural(threads, "thread")}`);
  const notes = html(
    "div",
    { class: "notes" },
    section("Your lines", unit.lines.map(lineOf)),
    section("Stores", unit.stores.map(valueOf)),
    section("Reads", unit.reads.map(valueOf)),
    section("Functions", unit.functions.map(launch)),
    section(
      "Autotuned (BEAM)",
      unit.candidates.map(([name, time]) => item(name, duration(time))),
    ),
  );
  if (!unit.uses) return { element: notes };
  const numbers = { unit: unit.id, limit: state.nodes ?? NODES, focus: state.focus };
  const pane = await graphPane(await ask("fused", numbers), (focus) => change({ focus }));
  return { element: html("div", { class: "kernel" }, notes, pane.element), ...controlling(pane) };
}

export function stepsTab(_, unit) {
  const row = ({ unit, title, stores, line }, at) => [
    whole(at + 1),
    unit === null ? title : html("a", { href: address({ unit }) }, title),
    stores.map(valueOf),
    line && lineOf(line),
  ];
  const steps = table(["#", "Step", "What it stores, and why", "Last line"], unit.steps.map(row));
  return { element: html("div", { class: "sheet" }, steps) };
}
