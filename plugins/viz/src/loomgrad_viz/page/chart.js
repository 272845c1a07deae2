// A canvas of tracks over one axis of time, which can be panned and zoomed.
//
// A track has a `label`, a `height`, and `items` in order of `start`, each with its `seconds` and
// `colour`. With `measure` and `format`, it is a plot, and an item's height shows its value.

import { afterPause, html, onDrag, tooltip } from "./dom.js";
import { clip, duration } from "./format.js";

const LABELS = 110;
const AXIS = 24;
const GAP = 10;

/** The position of the first item that ends after `time`. */
function firstAfter(items, time) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (items[middle].start + items[middle].seconds < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** `moved(start, span)` is called once the user has panned or zoomed. */
export function chart(tracks, length, { describe, open, moved }) {
  const height = tracks.reduce((sum, track) => (track.top = sum) + track.height + GAP, AXIS);
  const canvas = html("canvas", { style: { height: `${height}px` } });
  let [start, span] = [0, length];
  const scale = () => (canvas.clientWidth - LABELS - 16) / span;
  const timeAt = (x) => start + (x - LABELS) / scale();

  function drawAxis(pen, colour) {
    const rough = 110 / scale();
    const unit = 10 ** Math.floor(Math.log10(rough));
    const step = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough);
    const first = Math.ceil(start / step) * step;
    for (let tick = 0; first + tick * step <= start + span; tick++) {
      const x = LABELS + (first + tick * step - start) * scale();
      pen.fillStyle = colour("line");
      pen.fillRect(x, AXIS - 6, 1, height);
      pen.fillStyle = colour("faint");
      pen.fillText(tick ? `+${duration(tick * step)}` : first ? duration(first) : "0", x + 4, 10);
    }
  }

  function drawTrack(pen, colour, { label, top, height, items, measure, format, thinnest = 1 }) {
    const seen = items.slice(firstAfter(items, start), firstAfter(items, start + span) + 1);
    const peak = measure && seen.reduce((most, item) => Math.max(most, measure(item)), 0);
    const pixels = scale();
    const xOf = (time) => LABELS + Math.round((time - start) * pixels);
    const edge = xOf(start + span);
    let drawn = { right: 0, tall: 0 };
    for (const item of seen) {
      const left = Math.max(xOf(item.start), LABELS);
      const right = Math.min(xOf(item.start + item.seconds), edge);
      const tall = measure ? (height * measure(item)) / (peak || 1) : height;
      if (right < left || (right <= drawn.right && tall <= drawn.tall)) continue;
      const width = Math.max(right - left - (right - left > 4 && !measure), thinnest);
      drawn = { right: left + width, tall };
      pen.fillStyle = colour(item.colour);
      pen.fillRect(left, top + height - tall, width, tall);
      if (!measure && width > 36) {
        pen.fillStyle = "#fff";
        pen.fillText(clip(item.title, Math.floor(width / 6.7) - 1), left + 4, top + height / 2);
      }
    }
    pen.fillStyle = colour("text");
    pen.fillText(clip(label, 14), 16, top + (measure ? 8 : height / 2));
    pen.fillStyle = colour("faint");
    if (measure) pen.fillText(`≤ ${format(peak)}`, 16, top + 24);
  }

  function draw() {
    if (!canvas.clientWidth) return;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const [pen, style] = [canvas.getContext("2d"), getComputedStyle(canvas)];
    const colours = {};
    const colour = (name) => (colours[name] ??= style.getPropertyValue(`--${name}`));
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${colour("mono")}`;
    pen.textBaseline = "middle";
    drawAxis(pen, colour);
    for (const track of tracks) drawTrack(pen, colour, track);
  }

  function look(newStart, newSpan) {
    span = Math.min(newSpan, length);
    start = Math.min(Math.max(newStart, 0), length - span);
    draw();
  }

  function zoom(factor, around = start + span / 2) {
    const newSpan = Math.min(Math.max(span * factor, 1e-6), length);
    look(around - ((around - start) * newSpan) / span, newSpan);
  }

  function itemAt({ offsetX, offsetY }) {
    const track = tracks.find(({ top, height }) => top <= offsetY && offsetY < top + height);
    const [time, slack] = [timeAt(offsetX), (1 + (track?.thinnest ?? 1)) / scale()];
    const near = (at) => track.items[firstAfter(track.items, at)];
    if (!track || offsetX < LABELS) return undefined;
    return [near(time), near(time - slack)].find((item) => item?.start <= time + slack);
  }

  const settle = afterPause(() => canvas.isConnected && moved(start, span));
  canvas.onwheel = (event) => {
    event.preventDefault();
    look(start + event.deltaX / scale(), span);
    zoom(Math.exp(event.deltaY / 300), timeAt(event.offsetX));
    settle();
  };
  canvas.onpointermove = (event) => tooltip(event, itemAt(event) && describe(itemAt(event)));
  canvas.onpointerleave = (event) => tooltip(event);
  onDrag(
    canvas,
    (dx) => {
      look(start - dx / scale(), span);
      settle();
    },
    (event) => itemAt(event) && open(itemAt(event)),
  );
  new ResizeObserver(draw).observe(canvas);
  const moves = {
    ArrowLeft: () => look(start - span / 5, span),
    ArrowRight: () => look(start + span / 5, span),
    ArrowUp: () => zoom(1 / 2),
    ArrowDown: () => zoom(2),
    f: () => look(0, length),
  };
  const told = (move) => () => {
    move();
    moved(start, span);
  };
  const keys = Object.fromEntries(Object.entries(moves).map(([key, move]) => [key, told(move)]));
  return { canvas, keys, look };
}
