// Asks the server about the trace, and makes sure that all answers are about the same one.

import { query } from "./state.js";

/** What keeps a view from being shown. Its `kind` is "stopped", "replaced" or "address". */
export class Problem extends Error {
  constructor(kind) {
    super(kind);
    this.kind = kind;
  }
}

const answers = new Map();
let identity;

async function fetched(path) {
  const stopped = () => Promise.reject(new Problem("stopped"));
  const reply = await fetch(path).catch(stopped);
  identity ??= reply.headers.get("X-Trace");
  if (identity !== reply.headers.get("X-Trace")) throw new Problem("replaced");
  if (!reply.ok) throw new Problem("address");
  return reply.json().catch(stopped);
}

export function ask(question, numbers = {}) {
  const path = `api/${question}?${query(numbers)}`;
  if (!answers.has(path)) {
    answers.set(path, fetched(path));
    answers.get(path).catch(() => answers.delete(path));
  }
  return answers.get(path);
}
