// Launches, their rates and memory over time, and the kernels in order of their total time.

import { chart } from "./chart.js";
import { bar, html, table } from "./dom.js";
import { bytes, duration, giga, plural, whole } from "./format.js";
import { address, ask, change } from "./state.js";

const COLOURS = {
  Contraction: "a",
  Attention: "b",
  AttentionBackward: "b",
  Chain: "b", // what traces from 0.1.0 call AttentionBackward
  Reduction: "c",
  Map: "d",
};
const PHASE_COLOURS = { schedule: "a", build: "c", compile: "e" };

/** Unless `isReal`, launches are laid end to end, without the time between them. */
function launchesOf(columns, units, isReal) {
  let busy = 0;
  return columns.start.map((start, at) => {
    const [seconds, unit] = [columns.seconds[at], columns.unit[at]];
    busy += seconds;
    return {
      start: isReal ? start : busy - seconds,
      seconds,
      unit,
      title: columns.name[at],
      device: columns.device[at],
      colour: COLOURS[units.get(unit)?.kernel_class] ?? "e",
      flops: columns.flops[at],
      nbytes: columns.nbytes[at],
      total: seconds + columns.earlier[at],
      memory: columns.memory[at],
    };
  });
}

function tracksOf(launches, phases) {
  const devices = Map.groupBy(launches, (launch) => launch.device);
  const rate = (label, field) => ({
    label,
    height: 60,
    items: launches,
    measure: (launch) => (launch.total ? launch[field] / launch.total : 0),
    format: (peak) => giga(peak, 1),
  });
  const untilNext = (launch, at) => {
    const seconds = launches[at + 1] ? launches[at + 1].start - launch.start : launch.seconds;
    return { start: launch.start, seconds, memory: launch.memory, colour: "memory-use" };
  };
  return [
    ...(phases.length ? [{ label: "compiler", height: 26, items: phases }] : []),
    ...[...devices].map(([label, items]) => ({ label, height: 34, items })),
    rate("GFLOP/s", "flops"),
    rate("GB/s", "nbytes"),
    {
      label: "memory",
      height: 60,
      items: launches.map(untilNext),
      measure: (item) => item.memory,
      format: bytes,
    },
  ];
}

function describe({ title, seconds, total, flops, nbytes, memory }) {
  return [
    title && `${title}  ${duration(seconds)}`,
    nbytes > 0 && `${giga(flops, total)} GFLOP/s  ${giga(nbytes, total)} GB/s`,
    memory !== undefined && `${bytes(memory)} in use`,
  ];
}

/** Steps with no build, such as copies, are summed by name. */
function totals(launches, units, busy) {
  const groups = Map.groupBy(launches, ({ unit, title }) => unit ?? title);
  const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
  const row = ([key, items, seconds]) => {
    const unit = units.get(key);
    const runs = unit?.runs || items.length;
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
    ];
  };
  const timed = [...groups].map(([key, items]) => [key, items, sum(items, "seconds")]);
  const headings = ["Kernel", "Template", "#Runs", "#Each", "#Total", "Share", "#GFLOP/s", "#GB/s"];
  return table(headings, timed.toSorted((a, b) => b[2] - a[2]).map(row));
}

const made = new Map(); // by axis, so that coming back keeps the zoom

export async function timelineView(state, overview) {
  const isReal = state.axis === "real";
  if (!made.has(isReal)) made.set(isReal, makeView(await ask("timeline"), overview, isReal));
  return made.get(isReal);
}

function makeView(timeline, overview, isReal) {
  const units = new Map(overview.units.map((unit) => [unit.id, unit]));
  const launches = launchesOf(timeline.launches, units, isReal);
  if (!launches.length) {
    return { element: html("p", { class: "empty" }, "Nothing ran in this trace.") };
  }
  let reached = 0; // a phase within another, as under BEAM, is not drawn
  const phases = (isReal ? timeline.phases : [])
    .map((phase) => ({ ...phase, colour: PHASE_COLOURS[phase.name] ?? "e" }))
    .toSorted((a, b) => a.start - b.start)
    .filter(({ start, seconds }) => start >= reached && (reached = start + seconds));
  const end = [...launches, ...phases].reduce(
    (last, i) => Math.max(last, i.start + i.seconds),
    1e-6,
  );
  const open = ({ unit }) => unit != null && location.assign(address({ unit }));
  const { canvas, keys } = chart(tracksOf(launches, phases), end, describe, open);

  const busy = launches.reduce((total, launch) => total + launch.seconds, 0);
  const peak = launches.reduce((most, launch) => Math.max(most, launch.memory), 0);
  const facts = [
    `${whole(launches.length)} ${launches.length === 1 ? "launch" : "launches"}`,
    overview.full && "later launches were not recorded",
    `${duration(busy)} on ${plural(new Set(timeline.launches.device).size, "device")}`,
    `${bytes(peak)} at the peak`,
  ];
  const toggle = () => change({ axis: isReal ? null : "real" });
  const title = html(
    "div",
    { class: "title" },
    facts.filter(Boolean).map((text) => html("span", { class: "fact" }, text)),
    html("button", { onclick: toggle }, isReal ? "Show only launches" : "Show compiling and gaps"),
  );
  const sheet = html("div", { class: "sheet" }, totals(launches, units, busy));
  return { element: html("section", { class: "timeline" }, title, canvas, sheet), keys };
}
