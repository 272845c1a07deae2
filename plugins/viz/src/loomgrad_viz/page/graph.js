// Draws part of a graph, sources on top. Operands are numbered where their order matters.

import { afterPause, html, onDrag, svg, tooltip } from "./dom.js";
import { clip, place, plural, whole } from "./format.js";
import { change, current, remember } from "./state.js";

const LIMITS = [12, 25, 60, 150, 400];
const LETTER = 6.7;
const ROW = 14;
const SMALLEST_AT_FIRST = 0.55; // a larger graph opens on its focus rather than whole
const FAMILIES = {
  memory: /^(PARAM|BUFFER|GLOBAL|LOCAL|PRIVATE|LOAD|STORE|PREFETCH|COPY|CONTIGUOUS|UPDATE)$/,
  movement: /^(RESHAPE|PERMUTE|EXPAND|SHRINK|PAD|UNFOLD|GATHER|SCATTER|SHUFFLE)$/,
  loop: /^(RANGE|IOTA|GROUP_ID|THREAD_ID|DEFINE_VAR|IF|END|BARRIER)$/,
  reduction: /^(REDUCE.*|SCAN|PREFIX|NAMED|RESULT|MMA)$/,
};
const UNORDERED = /^(ADD|MUL|MAX|MIN|AND|OR|XOR|CMPEQ|CMPNE|SINK)$/;
const worker = new Worker("layout.js", { type: "module" });

function layOut(boxes, edges) {
  const { port1, port2 } = new MessageChannel();
  worker.postMessage({ boxes, edges }, [port2]);
  return new Promise((resolve, reject) => {
    port1.onmessage = ({ data }) => (data.error ? reject(Error(data.error)) : resolve(data));
  });
}

/** An argument without its record's name, and without a shape that the type already gives. */
function brief({ op, name, arg }) {
  if (name.startsWith("tile kernel")) return "";
  return /^(RESHAPE|EXPAND)$/.test(op)
    ? ""
    : arg.replace(/^\w+\((.*)\)$/, "$1").replace("op=Ops.", "");
}

function boxOf(node, shown) {
  const origin = node.line && `${node.line.gradient ? "∇ " : ""}${place(node.line)}`;
  const rows = [node.type.replaceAll(" ", ""), node.form ?? brief(node), origin];
  const details = rows.filter(Boolean).map((text) => clip(text, 30));
  const label = clip(node.name || node.op, 40);
  const letters = Math.max(label.length * 1.1, ...details.map((text) => text.length));
  const isCut = node.sources.some((source) => !shown.has(source));
  return {
    ...node,
    label,
    details,
    isCut,
    width: letters * LETTER + 18,
    height: ROW * details.length + 24,
  };
}

function drawBox(box, { x, y }) {
  const { width, height, line } = box;
  const family = Object.keys(FAMILIES).find((name) => FAMILIES[name].test(box.op)) ?? "";
  const frame = { x: -width / 2, y: -height / 2, width, height, rx: 6 };
  const origin = line && `${line.gradient ? "gradient of " : ""}${place(line)}  ${line.text}`;
  return svg(
    "g",
    {
      class: `node ${family} ${box.mark ?? ""} ${box.isCut ? "cut" : ""}`,
      transform: `translate(${x} ${y})`,
      "data-id": box.id,
      onpointermove: (event) =>
        tooltip(event, [`${box.label} ${box.type}`, box.arg, box.form, origin]),
      onpointerleave: (event) => tooltip(event),
    },
    box.isCut && svg("rect", { ...frame, transform: "translate(4 -4)" }),
    svg("rect", frame),
    svg("text", { class: "op", y: frame.y + 16 }, box.label),
    box.details.map((text, row) => svg("text", { y: frame.y + 16 + ROW * (row + 1) }, text)),
  );
}

/** The edges into one box, which enter it side by side without crossing. */
function drawEdges(edges, placed) {
  const inOrder = edges.toSorted((a, b) => a.route.at(-2).x - b.route.at(-2).x);
  return inOrder.map(({ from, to, route, operand }, at) => {
    const [source, target] = [placed.get(from), placed.get(to)];
    const port = (at + 1) / (edges.length + 1) - 0.5;
    const end = { x: target.x + port * target.width, y: target.y - target.height / 2 };
    const points = [{ x: source.x, y: source.y + source.height / 2 }, ...route.slice(2, -2), end];
    const curves = points.slice(1).map(({ x, y }, at) => {
      const middle = (points[at].y + y) / 2;
      return `C${points[at].x} ${middle} ${x} ${middle} ${x} ${y}`;
    });
    return [
      svg("path", { class: "edge", d: `M${points[0].x} ${points[0].y}${curves.join("")}` }),
      operand && svg("text", { class: "operand", x: end.x + 3, y: end.y - 3 }, operand),
    ];
  });
}

/** `explore(id)` is for a click on a node that has more behind it. See also `controlling`. */
export async function graphPane(picture, explore) {
  const shown = new Set(picture.nodes.map((node) => node.id));
  const boxes = picture.nodes.map((node) => boxOf(node, shown));
  const edges = boxes
    .flatMap(({ id, op, sources }) => {
      const isOrdered = sources.length > 1 && !UNORDERED.test(op);
      return sources.map((from, at) => ({ from, to: id, operand: isOrdered && at + 1 }));
    })
    .filter(({ from }) => shown.has(from));
  const { size, centres, routes } = await layOut(boxes, edges);
  const placed = new Map(boxes.map((box, at) => [box.id, centres[at]]));
  const routed = edges.map((edge, at) => ({ ...edge, route: routes[at] }));
  const scene = svg(
    "g",
    {},
    [...Map.groupBy(routed, ({ to }) => to).values()].map((into) => drawEdges(into, placed)),
    boxes.map((box, at) => drawBox(box, centres[at])),
  );
  const canvas = svg("svg", {}, scene);

  let view = { x: 0, y: 0, scale: 1 };
  function look(x, y, scale) {
    view = { x, y, scale };
    scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }
  function fit(smallest = 0) {
    const { width, height } = canvas.getBoundingClientRect();
    const fitting = Math.min(1.1, (width - 32) / size.width, (height - 56) / size.height);
    const scale = Math.max(fitting, smallest);
    const focus = placed.get(picture.focus);
    const offset = (room, length, centre) =>
      length * scale <= room - 32
        ? (room - length * scale) / 2
        : Math.min(16, Math.max(room / 2 - centre * scale, room - 16 - length * scale));
    look(offset(width, size.width, focus.x), offset(height - 24, size.height, focus.y), scale);
  }
  const settle = afterPause(() => canvas.isConnected && pane.moved());
  canvas.onwheel = (event) => {
    event.preventDefault();
    const { left, top } = canvas.getBoundingClientRect();
    const [x, y, factor] = [event.x - left, event.y - top, Math.exp(-event.deltaY / 500)];
    look(x - (x - view.x) * factor, y - (y - view.y) * factor, view.scale * factor);
    settle();
  };
  onDrag(
    canvas,
    (dx, dy) => {
      look(view.x + dx, view.y + dy, view.scale);
      settle();
    },
    ({ target }) => {
      const id = +target.closest(".cut")?.dataset.id;
      if (id === current().focus) resize(boxes.length, 1);
      else if (shown.has(id)) explore(id);
    },
  );

  function refit() {
    fit();
    pane.moved();
  }

  const isPart = boxes.length < picture.total;
  const count = `${isPart ? `${whole(boxes.length)} of ` : ""}${plural(picture.total, "node")}`;
  const controls = html(
    "div",
    { class: "controls" },
    count,
    html("button", { onclick: () => resize(boxes.length, -1), title: "Fewer nodes (-)" }, "−"),
    html("button", { onclick: () => resize(boxes.length, 1), title: "More nodes (+)" }, "+"),
    html("button", { onclick: refit, title: "Fit (f)" }, "fit"),
  );
  const pane = {
    element: html("div", { class: "graph" }, canvas, controls),
    count: boxes.length,
    fit,
    /** Its pan and zoom as text, which `show` takes. */
    view: () => [Math.round(view.x), Math.round(view.y), +view.scale.toPrecision(4)].join("_"),
    show(text = "") {
      const [x, y, scale] = text.split("_").map(Number);
      if (scale > 0 && Number.isFinite(x + y + scale)) look(x, y, scale);
      else fit(SMALLEST_AT_FIRST);
    },
  };
  return pane;
}

export function resize(count, direction) {
  const next = direction > 0 ? LIMITS.find((n) => n > count) : LIMITS.findLast((n) => n < count);
  change({ nodes: next ?? current().nodes });
}

/** What a view that holds these panes must do once it is shown, and for their keys. */
export function controlling(...panes) {
  const grow = (direction) => () => resize(Math.max(...panes.map((pane) => pane.count)), direction);
  const moved = () => remember({ look: panes.map((pane) => pane.view()).join("*") });
  for (const pane of panes) pane.moved = moved;
  return {
    shown: () => panes.forEach((pane, at) => pane.show(current().look?.split("*")[at])),
    keys: {
      f() {
        panes.forEach((pane) => pane.fit());
        moved();
      },
      "+": grow(1),
      "=": grow(1),
      "-": grow(-1),
    },
  };
}
