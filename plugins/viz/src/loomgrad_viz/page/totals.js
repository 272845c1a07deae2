// The sums and tables of the part of the timeline that is in view.

import { bar, html, table } from "./dom.js";
import { bytes, duration, giga, place, plural, whole } from "./format.js";
import { lineOf } from "./notes.js";
import { address } from "./state.js";

const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
const distinct = (items, field) =>
  new Set(items.map((item) => item[field] ?? null).filter((x) => x !== null));

export function factsOf(launches, count) {
  const part = launches.length < count ? `${whole(launches.length)} of ` : "";
  const replays = distinct(launches, "replay").size;
  const peak = launches.reduce((most, launch) => Math.max(most, launch.memory), 0);
  return [
    `${part}${whole(count)} ${count === 1 ? "launch" : "launches"}`,
    replays > 0 && plural(replays, "replay"),
    `${duration(sum(launches, "seconds"))} on ${plural(distinct(launches, "device").size, "device")}`,
    launches.length > 0 && `${bytes(peak)} at the peak`,
  ].filter(Boolean);
}

/** Where most of their time went, and how many other lines they have. */
function busiestLine(launches) {
  const lines = [
    ...Map.groupBy(
      launches.filter(({ line }) => line),
      ({ line }) => place(line),
    ),
  ];
  const [[name, [{ line }]] = ["", [{}]]] = lines.toSorted(
    (a, b) => sum(b[1], "seconds") - sum(a[1], "seconds"),
  );
  const others = lines.length > 1 && ` and ${lines.length - 1} more`;
  return line && html("small", { title: line.text }, line.gradient && "∇ ", name, others);
}

/** Steps with no build, such as copies, are summed by name. */
export function kernelTable(launches, units) {
  const groups = Map.groupBy(launches, ({ unit, title }) => unit ?? title);
  const busy = sum(launches, "seconds");
  const row = ([key, items, seconds]) => {
    const unit = units.get(key);
    const runs = (unit ? sum(items, "ends") : items.length) || 1; // the view may cut a run
    const name = unit ? html("a", { href: address({ unit: key }) }, unit.title) : key;
    return [
      [html("i", { class: `swatch ${items[0].colour}` }), name],
      unit?.template,
      whole(runs),
      duration(seconds / runs),
      duration(seconds),
      bar(seconds / busy),
      giga(sum(items, "flops"), seconds),
      giga(sum(items, "nbytes"), seconds),
      busiestLine(items),
    ];
  };
  const timed = [...groups].map(([key, items]) => [key, items, sum(items, "seconds")]);
  const headings = "Kernel,Template,#Runs,#Each,#Total,Share,#GFLOP/s,#GB/s,Main line".split(",");
  return table(headings, timed.toSorted((a, b) => b[2] - a[2]).map(row));
}

export function recordingTable(recordings) {
  const row = ({ function: name, reason, obstacle, line }) => [
    html("code", {}, name),
    [
      reason ?? "this is its first recording",
      obstacle && html("p", { class: "failed" }, `It cannot be replayed: ${obstacle}`),
    ],
    lineOf(line),
  ];
  return table(["Function", "Why it was recorded", "Line"], recordings.map(row));
}
