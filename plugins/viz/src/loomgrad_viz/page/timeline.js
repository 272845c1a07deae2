// Launches, replays, rates and memory over time, with the totals of what is in view.

import { chart } from "./chart.js";
import { html } from "./dom.js";
import { bytes, duration, giga, place, whole } from "./format.js";
import { ask, Problem } from "./server.js";
import { address, change, current, remember, visit } from "./state.js";
import { factsOf, kernelTable, recordingTable } from "./totals.js";
import { endOf, layOut } from "./tracks.js";

const ROUNDING = 2e-9; // of the times in an address

function describe({ title, seconds, total, flops, nbytes, line, memory }) {
  return [
    title && (seconds ? `${title}  ${duration(seconds)}` : title),
    nbytes > 0 && `${giga(flops, total)} GFLOP/s  ${giga(nbytes, total)} GB/s`,
    line && `${line.gradient ? "gradient of " : ""}${place(line)}  ${line.text}`,
    memory !== undefined && `${bytes(memory)} in use`,
  ];
}

const made = new Map(); // by axis, since a long trace takes a while to lay out

export async function timelineView(state, overview) {
  const isReal = state.axis === "real";
  if (!made.has(isReal)) made.set(isReal, makeView(await ask("timeline"), overview, isReal));
  const view = made.get(isReal);
  if ((state.from ?? 0) >= Math.min(state.to ?? Infinity, view.length))
    throw new Problem("address");
  return view;
}

function makeView(timeline, overview, isReal) {
  if (!timeline.launches.start.length) {
    const recordings = timeline.recordings.length > 0 && recordingTable(timeline.recordings);
    const nothing = html("p", { class: "empty" }, "Nothing ran in this trace.");
    return { element: html("div", { class: "sheet" }, nothing, recordings) };
  }
  const units = new Map(overview.units.map((unit) => [unit.id, unit]));
  const { launches, replays, recordings, tracks, length } = layOut(timeline, units, isReal);
  const [title, tabs, sheet] = [
    html("div", { class: "title" }),
    html("nav", { class: "tabs" }),
    html("div", { class: "sheet" }),
  ];

  function inView(items) {
    const { from = 0, to = length } = current();
    return items.filter((item) => endOf(item) > from + ROUNDING && item.start < to - ROUNDING);
  }

  /** The other axis, with the same launches in view. */
  function toggle() {
    const seen = inView(launches);
    const axis = isReal ? null : "real";
    if (!seen.length || seen.length === launches.length)
      return change({ axis, from: null, to: null });
    const other = layOut(timeline, units, !isReal).launches;
    const [first, last] = [seen[0], seen.at(-1)].map((each) => other[launches.indexOf(each)]);
    change({ axis, from: first.start, to: endOf(last) });
  }

  function drawTotals() {
    const [state, seen, recorded] = [current(), inView(launches), inView(recordings)];
    const label = isReal ? "Show only launches" : "Show compiling and gaps";
    title.replaceChildren(
      ...factsOf(seen, launches.length).map((text) => html("span", { class: "fact" }, text)),
      html("button", { onclick: toggle }, label),
    );
    const chosen = state.table === "recordings" ? state.table : null;
    const tab = (table, text) =>
      html("a", { href: address({ ...state, table }), class: table === chosen && "chosen" }, text);
    tabs.hidden = !recordings.length;
    tabs.replaceChildren(
      tab(null, "kernels"),
      tab("recordings", `recordings (${whole(recorded.length)})`),
    );
    sheet.replaceChildren(chosen ? recordingTable(recorded) : kernelTable(seen, units));
  }

  function moved(start, span) {
    remember(span < length ? { from: start, to: start + span } : { from: null, to: null });
    drawTotals();
  }

  const zoomTo = (item) => item && change({ from: item.start, to: endOf(item) });
  function open(item) {
    if (item.isReplay) zoomTo(item);
    else if (item.function) change({ table: "recordings" });
    else if (item.unit != null) visit(address({ unit: item.unit, place: item.place }));
  }

  const { canvas, keys, look } = chart(tracks, length, { describe, open, moved });
  const from = () => current().from ?? -1;
  return {
    element: html("section", { class: "timeline" }, title, canvas, tabs, sheet),
    length,
    shown() {
      const { from = 0, to = length } = current();
      look(from, to - from);
      drawTotals();
    },
    keys: {
      ...keys,
      n: () => zoomTo(replays.find(({ start }) => start > from() + ROUNDING)),
      p: () =>
        zoomTo(replays.findLast(({ start }) => start < (current().from ?? length) - ROUNDING)),
    },
  };
}
