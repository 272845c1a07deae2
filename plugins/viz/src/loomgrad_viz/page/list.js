// The list of schedules and kernels, and its filter.

import { bar, html } from "./dom.js";
import { duration, plural } from "./format.js";
import { address, current, remember } from "./state.js";

function linkOf(unit, longest) {
  const about = [unit.template, ...unit.operations].filter(Boolean).join(", ");
  return html(
    "a",
    { class: `${unit.name} ${unit.error ? "failed" : ""}`, title: `${unit.title}\n${about}` },
    html(
      "span",
      {},
      unit.title.split(/(?= #\d+$)/).map((part) => html("span", {}, part)),
    ),
    unit.length > 0 && html("small", {}, plural(unit.length, "step")),
    unit.runs > 0 && [html("small", {}, duration(unit.seconds)), bar(unit.seconds / longest)],
  );
}

export function unitList(units) {
  const longest = units.reduce((most, unit) => Math.max(most, unit.seconds), 0);
  const links = new Map(units.map((unit) => [unit, linkOf(unit, longest)]));
  const none = html("p", { class: "empty", hidden: true }, "Nothing matches.");
  let typing = 0; // each visit to the filter is one entry of the history

  function update() {
    const { filter: text = "", tab } = current();
    if (filter.value !== text) filter.value = text;
    links.forEach((link, unit) => {
      const { title, template, operations } = unit;
      link.hidden = !`${title} ${template} ${operations}`
        .toLowerCase()
        .includes(text.toLowerCase());
      link.href = address({ unit: unit.id, tab });
    });
    none.hidden = [...links.values()].some((link) => !link.hidden);
  }
  const filter = html("input", {
    type: "search",
    placeholder: "Filter by name, template or operation  ( / )",
    onfocus: () => typing++,
    oninput() {
      remember({ filter: filter.value || null }, `filter ${typing}`);
      update();
    },
    onkeydown: ({ key }) => (key === "Enter" || key === "Escape") && filter.blur(),
  });

  return {
    element: html("aside", {}, filter, html("nav", { id: "units" }, [...links.values()], none)),
    filter,
    show(chosen) {
      update();
      links.forEach((link, unit) => link.classList.toggle("chosen", unit === chosen));
      links.get(chosen).scrollIntoView({ block: "nearest" });
    },
    /** The listed unit that is `direction` away from `unit`, if there is one. */
    neighbour(unit, direction) {
      const listed = units.filter((each) => each === unit || !links.get(each).hidden);
      return listed[listed.indexOf(unit) + direction];
    },
  };
}
