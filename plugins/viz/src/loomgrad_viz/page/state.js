// What is shown lives in the address, so that links, reloads and the back button all work.

const FORMS = {
  ...Object.fromEntries(["unit", "place", "stage", "step", "focus"].map((key) => [key, /^\d+$/])),
  nodes: /^[1-9]\d{0,2}$/,
  from: /^\d+(\.\d+)?$/,
  to: /^\d+(\.\d+)?$/,
};
const KEPT = ["filter", "axis", "from", "to"]; // from one view to the next

const entries = () => [...new URLSearchParams(location.hash.slice(1))];
const isNumber = (key) => Object.hasOwn(FORMS, key);

export function current() {
  return Object.fromEntries(entries().map(([key, text]) => [key, isNumber(key) ? +text : text]));
}

export const isWellFormed = () =>
  entries().every(([key, text]) => !isNumber(key) || FORMS[key].test(text));

export function query(values) {
  const spelled = (value) =>
    typeof value === "number" ? value.toFixed(9).replace(/\.?0+$/, "") : value;
  const given = Object.entries(values).filter(([, value]) => value != null);
  return `${new URLSearchParams(given.map(([key, value]) => [key, spelled(value)]))}`;
}

/** The address of another view, where a graph opens afresh. */
export function address(state) {
  const kept = Object.entries(current()).filter(([key]) => KEPT.includes(key));
  return `#${query({ ...Object.fromEntries(kept), ...state, look: null })}`;
}

// A link that was drawn before a zoom or the filter changed must keep those too.
addEventListener("click", ({ target }) => {
  const link = target.closest("a[href^='#']");
  if (!link) return;
  const own = [...new URLSearchParams(link.hash.slice(1))].filter(([key]) => !KEPT.includes(key));
  link.href = address(Object.fromEntries(own));
});

let last = {};
let isKeyHeld = false;
addEventListener("keydown", ({ repeat }) => (isKeyHeld = repeat), true);
addEventListener("keyup", () => (isKeyHeld = false), true);
addEventListener("blur", () => (isKeyHeld = false));

/** Adds to the history, but only once for a held key or for the steps of one named `gesture`. */
function go(hash, gesture) {
  if (hash === (location.hash || "#")) return;
  const goesOn =
    last.hash === location.hash && (isKeyHeld || (gesture && last.gesture === gesture));
  history[goesOn ? "replaceState" : "pushState"](history.state, "", hash);
  last = { gesture, hash: location.hash };
}

export function visit(hash) {
  go(hash);
  dispatchEvent(new Event("hashchange"));
}

export const change = (changes) => visit(address({ ...current(), ...changes }));

/** Notes in the address what the page shows already, such as a zoom. */
export function remember(changes, gesture) {
  go(`#${query({ ...current(), ...changes })}`, gesture);
  dispatchEvent(new Event("remembered"));
}
