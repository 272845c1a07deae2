// Numbers and places as short text.

const three = (value) => (value >= 100 ? value.toFixed(0) : value.toFixed(value >= 10 ? 1 : 2));

export function duration(seconds) {
  if (seconds >= 1) return `${three(seconds)} s`;
  return seconds >= 1e-3 ? `${three(seconds * 1e3)} ms` : `${three(seconds * 1e6)} µs`;
}

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  return power ? `${three(count / 1024 ** power)} ${" KMGT"[power]}iB` : `${count} B`;
}

export const giga = (count, seconds) => (seconds ? three(count / seconds / 1e9) : "");
export const whole = (count) => count.toLocaleString("en");
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const place = ({ file, number }) => `${file.split(/[/\\]/).at(-1)}:${number}`;
export const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

export function tally(names) {
  const groups = [...Map.groupBy(names, (name) => name)].toSorted(
    (a, b) => b[1].length - a[1].length,
  );
  return groups.map(([name, { length }]) => `${length} ${name}`).join(", ");
}

export function age(date) {
  const minutes = Math.floor((Date.now() - date) / 60_000);
  if (minutes < 60) return minutes < 1 ? "just now" : `${plural(minutes, "minute")} ago`;
  const hours = Math.floor(minutes / 60);
  return `${hours < 48 ? plural(hours, "hour") : plural(Math.floor(hours / 24), "day")} ago`;
}
