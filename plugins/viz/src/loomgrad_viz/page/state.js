// What is shown lives in the address, so that links, reloads and the back button all work.

export function current() {
  const entries = [...new URLSearchParams(location.hash.slice(1))];
  return Object.fromEntries(entries.map(([key, text]) => [key, /^\d+$/.test(text) ? +text : text]));
}

function query(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value != null));
}

export const address = (state) => `#${query(state)}`;

/** Changes part of the state, without adding to the history. */
export function change(changes) {
  location.replace(address({ ...current(), ...changes }));
}

const answers = new Map();

export function ask(question, numbers = {}) {
  const path = `api/${question}?${query(numbers)}`;
  if (!answers.has(path)) {
    const read = (reply) => (reply.ok ? reply.json() : Promise.reject(Error(reply.statusText)));
    answers.set(path, fetch(path).then(read));
    answers.get(path).catch(() => answers.delete(path));
  }
  return answers.get(path);
}
