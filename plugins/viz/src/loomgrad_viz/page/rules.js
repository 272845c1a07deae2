// How often each rule was tried and fired, and what that cost.

import { bar, html, table } from "./dom.js";
import { duration, place, whole } from "./format.js";
import { ask } from "./server.js";
import { address } from "./state.js";

export async function rulesView() {
  const rules = (await ask("rules")).toSorted((a, b) => b.seconds - a.seconds);
  function row(rule) {
    const [unit, stage, step] = rule.first ?? [];
    const href = address({ unit, tab: "passes", stage, step });
    return [
      rule.first ? html("a", { href, title: "See it fire" }, rule.name) : rule.name,
      whole(rule.fired),
      whole(rule.tried),
      duration(rule.seconds),
      bar(rule.seconds / rules[0].seconds),
      rule.doc.trim().split("\n")[0],
      rule.file && html("small", { title: rule.file }, place(rule)),
    ];
  }
  const headings = ["Rule", "#Fired", "#Tried", "#Time", "", "What it knows", "Where"];
  return { element: html("div", { class: "sheet" }, table(headings, rules.map(row))) };
}
