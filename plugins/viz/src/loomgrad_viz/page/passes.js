// A unit's passes: each one's graph, and each rule that fired with the graph before and after.

import { code } from "./code.js";
import { html } from "./dom.js";
import { place, whole } from "./format.js";
import { controlling, graphPane, resize } from "./graph.js";
import { ask, Problem } from "./server.js";
import { address, change, current } from "./state.js";

const NODES_OF_A_GRAPH = 60;
const NODES_OF_A_STEP = 12;

/** A stage's positions are its steps, and last the graph that it leaves. A failure leaves none. */
const lastOf = ({ rules, error }) => rules.length - (error && rules.length ? 1 : 0);

function position(state, stages) {
  const failed = stages.findIndex((stage) => stage.error);
  const stage = Math.min(state.stage ?? Math.max(failed, 0), stages.length - 1);
  const last = lastOf(stages[stage]);
  return { stage, step: Math.min(state.step ?? (stages[stage].error ? last : 0), last) };
}

function move(stages, byStage, byStep) {
  let { stage, step } = position(current(), stages);
  step += byStep;
  if (byStage || step < 0 || step > lastOf(stages[stage])) {
    stage += byStage + byStep;
    if (!stages[stage]) return;
    step = byStep < 0 ? lastOf(stages[stage]) : 0;
  }
  change({ stage, step, focus: null });
}

async function graphOf(state, unit, stage) {
  const limit = state.nodes ?? NODES_OF_A_GRAPH;
  const picture = await ask("graph", { unit: unit.id, stage, limit, focus: state.focus });
  const pane = await graphPane(picture, (focus) => change({ focus }));
  return { content: pane.element, ...controlling(pane) };
}

async function stepOf(state, unit, stage, step) {
  const limit = state.nodes ?? NODES_OF_A_STEP;
  const { rule, before, after, error } = await ask("step", { unit: unit.id, stage, step, limit });
  const pictures = error ? { "failed here": before } : { before, after };
  const draw = (picture) => graphPane(picture, () => resize(limit, 1));
  const panes = await Promise.all(Object.values(pictures).map(draw));
  const side = ([label, { text }], at) =>
    html(
      "figure",
      { class: label },
      html("figcaption", { title: text }, html("b", {}, label), html("code", {}, text)),
      panes[at].element,
    );
  const summary = html(
    "summary",
    {},
    html("b", { id: "rule" }, rule.name),
    html("span", {}, rule.doc.trim().split("\n")[0]),
    rule.file && html("code", { title: rule.file }, place(rule)),
  );
  const isOpen = document.querySelector(".rule")?.open;
  const content = [
    html("details", { class: "rule", open: isOpen }, summary, code(rule.source, rule.number)),
    html("div", { class: "sides" }, Object.entries(pictures).map(side)),
  ];
  return { content, ...controlling(...panes) };
}

function stepper(stages, stage, step, rules) {
  const steps = stages[stage].rules;
  const option = (rule, at) => new Option(`${at + 1}  ${rules[rule].name}`, at);
  const choice = html(
    "select",
    { onchange: ({ target }) => change({ stage, step: target.value }), "aria-label": "Rule" },
    steps.map(option),
    lastOf(stages[stage]) === steps.length && new Option("result", steps.length),
  );
  choice.value = step;
  return html(
    "div",
    { class: "stepper" },
    html("button", { onclick: () => move(stages, 0, -1), title: "Previous (←)" }, "←"),
    html("button", { onclick: () => move(stages, 0, 1), title: "Next (→)" }, "→"),
    steps.length > 0 && choice,
    html(
      "span",
      { id: "position" },
      step < steps.length
        ? `rule ${whole(step + 1)} of ${whole(steps.length)}`
        : "the graph at the end of this pass",
    ),
  );
}

export async function passesTab(state, unit) {
  const { stages } = unit;
  const { stage, step } = position(state, stages);
  if (state.stage > stage || state.step > step) throw new Problem("address");
  const isStep = step < stages[stage].rules.length;
  const [body, rules] = await Promise.all([
    isStep ? stepOf(state, unit, stage, step) : graphOf(state, unit, stage),
    ask("rules"),
  ]);
  const link = (each, at) =>
    html(
      "a",
      {
        href: address({ ...state, stage: at, step: null, focus: null }),
        class: `${at === stage ? "chosen" : ""} ${each.error ? "failed" : ""}`,
      },
      each.name,
      each.rules.length > 0 && html("small", {}, whole(each.rules.length)),
    );
  return {
    element: html(
      "div",
      { class: "passes" },
      html("nav", { class: "stages" }, stages.map(link)),
      stepper(stages, stage, step, rules),
      body.content,
    ),
    shown: body.shown,
    keys: {
      ...body.keys,
      ArrowLeft: () => move(stages, 0, -1),
      ArrowRight: () => move(stages, 0, 1),
      ArrowUp: () => move(stages, -1, 0),
      ArrowDown: () => move(stages, 1, 0),
    },
  };
}
