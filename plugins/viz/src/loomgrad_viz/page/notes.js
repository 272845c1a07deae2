// The small parts that say what a value or a line is: a text, with a remark under it.

import { html } from "./dom.js";
import { place } from "./format.js";

export const item = (first, second) => html("p", {}, first, html("small", {}, second));

export const section = (title, items) =>
  items.length > 0 && html("div", {}, html("h2", {}, title), items);

export function valueOf({ op, name, type, reason }) {
  return item(html("code", {}, `${name || op} ${type}`), html("span", { class: "why" }, reason));
}

export function lineOf(line, remark) {
  const where = `${line.gradient ? "gradient of " : ""}${place(line)} in ${line.function}`;
  const text = html("code", { class: "line", title: line.file }, line.text || place(line));
  return item(text, remark ? `${where}, ${remark}` : where);
}
