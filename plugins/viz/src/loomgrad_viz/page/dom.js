// Builds elements. Strings always become text nodes, so nothing in a trace is ever read as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Headings that start with "#" are of numbers, which align right. */
export function table(headings, rows) {
  const align = (column) => ({ class: headings[column].startsWith("#") && "number" });
  const head = headings.map((text, column) => html("th", align(column), text.replace("#", "")));
  const cells = (row) => row.map((cell, column) => html("td", align(column), cell));
  return html(
    "table",
    {},
    html("thead", {}, html("tr", {}, head)),
    html(
      "tbody",
      {},
      rows.map((row) => html("tr", {}, cells(row))),
    ),
  );
}

export function bar(share) {
  return html("span", { class: "bar" }, html("i", { style: { width: `${100 * share || 0}%` } }));
}

/** Shows `lines` beside the pointer, or hides the tooltip if there are none. */
export function tooltip(event, lines) {
  const box = document.getElementById("tooltip");
  box.hidden = !lines;
  if (!lines) return;
  box.replaceChildren(...lines.filter(Boolean).map((line) => html("div", {}, line)));
  box.style.left = `${Math.min(event.clientX + 14, innerWidth - box.offsetWidth - 8)}px`;
  box.style.top = `${Math.min(event.clientY + 14, innerHeight - box.offsetHeight - 8)}px`;
}

/** `action`, put off until calls have paused, as they do at the end of a scroll or a drag. */
export function afterPause(action) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, 150);
  };
}

/** Calls `move(dx, dy)` during a drag, and `click(event)` after a press that was not one. */
export function onDrag(element, move, click) {
  element.onpointerdown = (down) => {
    let last = down;
    const follow = (event) => {
      if (last === down && Math.hypot(event.x - down.x, event.y - down.y) < 4) return;
      move(event.x - last.x, event.y - last.y);
      last = event;
    };
    const finish = () => {
      removeEventListener("pointermove", follow);
      if (last === down) click(down);
    };
    addEventListener("pointermove", follow);
    addEventListener("pointerup", finish, { once: true });
  };
}
