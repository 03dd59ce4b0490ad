// The server's state, and the changes on their way to it. A change waits in the outbox, through a reload or a lost
// server, until the server says that it is on disk.
const POLL_MS = 1000;
const STALLED_MS = 15000;
const MOST_UNDONE = 200;

export class Connection {
  state = null;
  problem = ""; // why nothing can be saved for now
  tableIsGone = false; // if that is why
  outbox = [];
  history = []; // what this tab can undo, the latest last
  #busy = false;

  constructor(onChange, onRefusal) {
    Object.assign(this, { onChange, onRefusal });
    setInterval(() => document.hidden && !this.outbox.length || this.sync(), POLL_MS);
    addEventListener("focus", () => this.sync());
    addEventListener("beforeunload", (event) => this.problem && this.outbox.length && event.preventDefault());
  }

  // With a `summary`, the change can be undone.
  send(action, body, summary) {
    this.outbox.push({ action, body, summary });
    this.#remember();
    this.onChange();
    this.sync();
  }

  undo() {
    const { action, body } = this.history.pop().undo;
    this.send(action, body);
  }

  // It passes the outbox, whose changes are waiting for it.
  async restoreTable() {
    await this.#post({ action: "restore", body: {} }).catch(() => null);
    this.sync();
  }

  // One request at a time, so that changes arrive in order and no older state replaces a newer one.
  async sync() {
    if (this.#busy) return;
    this.#busy = true;
    try {
      do await this.#exchange(this.outbox[0]);
      while (this.outbox.length);
    } catch (error) {
      const lost = "augwise does not answer. Start the same command again, and this page will carry on.";
      this.problem = ["TypeError", "TimeoutError"].includes(error.name) ? lost : error.message;
      this.onChange();
    }
    this.#busy = false;
  }

  async #exchange(change) {
    const response = await (change ? this.#post(change) : fetch("state", { signal: AbortSignal.timeout(STALLED_MS) }));
    const answer = await response.json();
    this.tableIsGone = Boolean(answer.gone || answer.state?.gone);
    // 403: this address is no longer the page's, which is no reason to drop the change.
    if (response.status >= 500 || response.status === 403 || (!change && !response.ok)) throw new Error(answer.error);
    if (change) {
      this.outbox.shift();
      if (answer.error || answer.warning) this.onRefusal(answer.error || answer.warning);
      if (change.summary && answer.undo) this.history.push({ summary: change.summary, undo: answer.undo });
      this.#remember();
    }
    if (response.ok) {
      if (this.state?.table !== answer.state.table) this.#recall(answer.state.table);
      this.state = answer.state;
    }
    this.problem = answer.state?.problem ?? "";
    this.onChange();
  }

  #post({ action, body }) {
    const headers = { "Content-Type": "application/json" };
    return fetch(`${action}?table=${this.state.table}`, { method: "POST", headers, body: JSON.stringify(body) });
  }

  #remember() {
    this.history = this.history.slice(-MOST_UNDONE);
    try {
      sessionStorage.setItem(this.state.table, JSON.stringify([this.outbox, this.history]));
    } catch {
      // The browser's storage is full. Undo then lasts only until a reload.
    }
  }

  #recall(table) {
    [this.outbox, this.history] = JSON.parse(sessionStorage.getItem(table) ?? "[[], []]");
  }
}
