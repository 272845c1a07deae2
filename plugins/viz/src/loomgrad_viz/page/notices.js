// Says what is wrong with a trace, or why a view cannot be shown, and what to do about it.

import { html } from "./dom.js";
import { clip } from "./format.js";

export function noticesOf({ cut, full, crash }) {
  const notice = (...children) => html("div", { class: "notice" }, children);
  const summary = html("summary", {}, `The program ended with ${clip(crash?.error ?? "", 200)}`);
  return [
    cut && notice("This trace is cut short, as by a full disk. All before the cut is shown."),
    full && notice("This trace is full. Later launches were not recorded, and are not counted."),
    crash && notice(html("details", {}, summary, html("pre", {}, crash.traceback))),
  ].filter(Boolean);
}

export function problemOf(error, retry) {
  const say = (text, label, onclick) =>
    html("p", { class: "problem" }, text, " ", html("button", { onclick }, label));
  const start = () => location.assign(location.pathname);
  const command = html("code", {}, `loomgrad viz --port ${location.port}`);
  switch (error.kind) {
    case "stopped":
      return say(["The server has stopped. Start it again with ", command], "Try again", retry);
    case "replaced":
      return say("The server now has another trace than this address is of.", "Open it", start);
    case "address":
      return say("This address names nothing in this trace.", "Go to its start", start);
    default:
      return say(`This cannot be shown: ${error.message}.`, "Go to the start", start);
  }
}
