// A schedule's steps, after what a partial backend claimed of it and what was declined.

import { html, table } from "./dom.js";
import { plural, tally, whole } from "./format.js";
import { item, lineOf, section, valueOf } from "./notes.js";
import { address } from "./state.js";

function partitionOf({ device, fallback, claimed, declined, copies }) {
  const subgraph = (names) => item(html("code", {}, names.join(", ")));
  return html(
    "div",
    { class: "partition" },
    html(
      "div",
      {},
      html("h2", {}, `${device} claims ${plural(claimed.length, "subgraph")}`),
      claimed.map(subgraph),
    ),
    section(
      `${fallback} runs the rest`,
      declined.length ? [item(html("code", {}, tally(declined)))] : [],
    ),
    section("Copied in each run", copies.map(valueOf)),
  );
}

function refusalOf(value) {
  return html("div", { class: "refusal" }, valueOf(value), value.line && lineOf(value.line));
}

export function stepsTab(_, { steps, partitions, refusals }, overview) {
  const runs = (count) => overview.counts_lines && count > 0 && plural(count, "run");
  const row = ({ unit, title, depth, operations, stores, places }, at) => [
    whole(at + 1),
    html(
      "div",
      { class: "step", style: { marginLeft: `${depth * 18}px` } },
      item(
        unit === null ? title : html("a", { href: address({ unit, place: places[0].id }) }, title),
        operations.join(", "),
      ),
    ),
    stores.map(valueOf),
    places.map((each) => each.line && lineOf(each.line, runs(each.runs))),
  ];
  const sheet = html(
    "div",
    { class: "sheet" },
    partitions.map(partitionOf),
    section("Not run as one operation", refusals.map(refusalOf)),
    table(["#", "Step", "What it stores, and why", "Main line"], steps.map(row)),
  );
  return { element: sheet };
}
