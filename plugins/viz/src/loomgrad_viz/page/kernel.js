// What a kernel computes, for which lines and steps, and why it ends where it does.

import { html } from "./dom.js";
import { duration, place, plural } from "./format.js";
import { controlling, graphPane } from "./graph.js";
import { item, lineOf, section, valueOf } from "./notes.js";
import { ask } from "./server.js";
import { address, change } from "./state.js";

const NODES = 60;

const stepOf = ({ step, title }) => `step ${step + 1} of ${title}`;

function usageOf(state, { id: unit, usage }, isCounted) {
  const runs = (count) => isCounted && plural(count, "run");
  const { step, title, schedule } = usage.places.find(({ id }) => id === usage.place);
  const shown = () => [
    `step ${step + 1} of `,
    html("a", { href: address({ unit: schedule }) }, title),
  ];
  const link = (each) =>
    item(
      html("a", { href: address({ unit, place: each.id }) }, stepOf(each)),
      [each.line && place(each.line), runs(each.runs), each.id === usage.place && "shown"]
        .filter(Boolean)
        .join(", "),
    );
  const isOne = state.place !== undefined && usage.places.length > 1;
  const lines = usage.lines.map(([line, count]) => lineOf(line, runs(count)));
  const all = html("p", {}, html("a", { href: address({ unit }) }, "Show those of all its steps"));
  return [
    isOne ? section(["Your lines, in ", shown()], [...lines, all]) : section("Your lines", lines),
    section(["Stores, in ", shown()], usage.stores.map(valueOf)),
    section("Reads", usage.reads.map(valueOf)),
    section("Used by", usage.places.map(link)),
  ];
}

export async function kernelTab(state, unit, overview) {
  const launch = ([name, groups, threads]) =>
    item(html("code", {}, name), `${plural(groups, "group")} of ${plural(threads, "thread")}`);
  const candidate = ([name, time], at) =>
    item(
      at === unit.winner ? html("b", { class: "winner" }, `${name} (chosen)`) : name,
      duration(time),
    );
  const notes = html(
    "div",
    { class: "notes" },
    unit.usage && usageOf(state, unit, overview.counts_lines),
    section("Autotuned (BEAM)", unit.candidates.map(candidate)),
    section("Functions", unit.functions.map(launch)),
  );
  if (!unit.usage) return { element: notes };
  const limit = state.nodes ?? NODES;
  const numbers = { unit: unit.id, place: unit.usage.place, limit, focus: state.focus };
  const pane = await graphPane(await ask("fused", numbers), (focus) => change({ focus }));
  return { element: html("div", { class: "kernel" }, notes, pane.element), ...controlling(pane) };
}
