// Numbered, coloured source text. One rough grammar serves C, LLVM IR, assembly and Python.

import { html } from "./dom.js";

const WORDS =
  "define|declare|load|store|call|br|ret|phi|select|if|else|for|while|return|const|extern|" +
  "void|fn|let|var|def|not|and|or|in|is|None|True|False|end|below";
const TOKEN = new RegExp(
  String.raw`(?<comment>\/\/ .*|# .*|""".*)|(?<name>[%@$][\w.]+)|(?<word>\b(?:${WORDS})\b)|` +
    String.raw`(?<literal>\b(?:0x[\da-fA-F]+|\d+\.?\d*(?:e[-+]?\d+)?f?)\b)`,
  "g",
);
const LINES_IN_A_BLOCK = 100; // the browser lays out only the blocks that are in sight

function coloured(line) {
  const parts = [];
  let end = 0;
  for (const match of line.matchAll(TOKEN)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.push(line.slice(end, match.index), html("span", { class: kind }, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, line.slice(end)];
}

export function code(text, firstNumber = 1) {
  const lines = text.trimEnd().split("\n");
  const blocks = [];
  for (let start = 0; start < lines.length; start += LINES_IN_A_BLOCK) {
    const row = (line, at) =>
      html("div", { "data-line": firstNumber + start + at }, coloured(line));
    const rows = lines.slice(start, start + LINES_IN_A_BLOCK).map(row);
    blocks.push(html("div", { class: start > 0 && "later" }, rows));
  }
  return html("pre", { class: "code" }, blocks);
}
