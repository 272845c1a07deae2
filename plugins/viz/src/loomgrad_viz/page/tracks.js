// Lays a trace's launches, replays, recordings and compiling out along one axis of time.

import { bytes, giga } from "./format.js";

const COLOURS = {
  Contraction: "a",
  Attention: "b",
  AttentionBackward: "b",
  Chain: "b", // what traces from 0.1.0 call AttentionBackward
  Reduction: "c",
  Map: "d",
};
const PHASE_COLOURS = { schedule: "a", build: "c", compile: "e" };

export const endOf = ({ start, seconds }) => start + seconds;

/** Unless `isReal`, launches are laid end to end, without the time between them. */
function launchesOf({ launches: columns, places }, units, isReal) {
  let busy = 0;
  return columns.start.map((time, at) => {
    const [seconds, unit, place] = [columns.seconds[at], columns.unit[at], columns.place[at]];
    busy += seconds;
    return {
      time,
      start: isReal ? time : busy - seconds,
      seconds,
      unit,
      place,
      line: places[place],
      replay: columns.replay[at],
      ends: columns.ends[at],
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

function replaysOf(functions, launches) {
  const counts = new Map();
  const replayed = launches.filter(({ replay }) => replay !== null);
  return [...Map.groupBy(replayed, ({ replay }) => replay)].map(([number, own]) => {
    const [name, { start }] = [functions[number], own[0]];
    counts.set(name, (counts.get(name) ?? 0) + 1);
    const title = `${name}, replay ${counts.get(name)}`;
    return { start, seconds: endOf(own.at(-1)) - start, title, colour: "e", isReplay: true };
  });
}

/** A recording ends with its first run, and is marked within the last launch of that. */
function recordingsOf(recordings, launches) {
  let at = 0;
  return recordings.map((each) => {
    while (launches[at + 1]?.time < each.time) at++;
    const title = `${each.function} was recorded${each.reason ? ` again: ${each.reason}` : ""}`;
    const start = launches[at].start + launches[at].seconds / 2;
    return { ...each, start, seconds: 0, title, colour: each.reason ? "removed" : "added" };
  });
}

function phasesOf(phases) {
  let reached = 0; // a phase within another, as under BEAM, is not drawn
  return phases
    .map((phase) => ({ ...phase, colour: PHASE_COLOURS[phase.name] ?? "e" }))
    .toSorted((a, b) => a.start - b.start)
    .filter(({ start, seconds }) => start >= reached && (reached = start + seconds));
}

export function layOut(timeline, units, isReal) {
  const launches = launchesOf(timeline, units, isReal);
  const replays = replaysOf(timeline.replays, launches);
  const recordings = recordingsOf(timeline.recordings, launches);
  const phases = isReal ? phasesOf(timeline.phases) : [];
  const devices = Map.groupBy(launches, (launch) => launch.device);
  const plot = (label, items, measure, format) => ({ label, height: 48, items, measure, format });
  const rate = (label, field) =>
    plot(
      label,
      launches,
      (each) => (each.total ? each[field] / each.total : 0),
      (peak) => giga(peak, 1),
    );
  const untilNext = (launch, at) => {
    const seconds = launches[at + 1] ? launches[at + 1].start - launch.start : launch.seconds;
    return { start: launch.start, seconds, memory: launch.memory, colour: "memory-use" };
  };
  const tracks = [
    { label: "compiler", height: 26, items: phases },
    { label: "recordings", height: 12, items: recordings, thinnest: 4 },
    { label: "replays", height: 22, items: replays },
    ...[...devices].map(([label, items]) => ({ label, height: 34, items })),
    rate("GFLOP/s", "flops"),
    rate("GB/s", "nbytes"),
    plot("memory", launches.map(untilNext), (item) => item.memory, bytes),
  ].filter(({ items }) => items.length);
  const length = [...launches, ...phases].reduce((last, each) => Math.max(last, endOf(each)), 1e-6);
  return { launches, replays, recordings, tracks, length };
}
