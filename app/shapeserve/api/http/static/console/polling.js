// Repeats a call while the page is visible, and less often if the server is slow to answer it.

const LEAST_PAUSE_MS = 1000;
const PAUSE_FOR_EACH_MS_OF_POLL = 10; // so that a busy server, or one with many models, is spared

/** `poll` is told how many seconds should have passed since its last turn. */
export function keepPolling(poll, mostPauseMs) {
  let timer = null;
  let [lastMs, pauseMs] = [0, LEAST_PAUSE_MS];

  async function turn() {
    clearTimeout(timer);
    timer = null;
    const started = performance.now();
    try {
      if (!document.hidden) await poll((lastMs + pauseMs) / 1000);
    } finally {
      const tookMs = performance.now() - started;
      // One slow poll is chance.
      const wanted = Math.min(tookMs, lastMs) * PAUSE_FOR_EACH_MS_OF_POLL;
      [lastMs, pauseMs] = [tookMs, Math.min(Math.max(wanted, LEAST_PAUSE_MS), mostPauseMs)];
      timer = setTimeout(turn, pauseMs);
    }
  }

  document.addEventListener("visibilitychange", () => timer !== null && turn());
  turn();
}
