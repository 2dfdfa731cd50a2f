const failing = new Set();

// Runs `refresh` again and again while the page can be seen, and says so on the page when it fails.
// It returns a function that cuts the next pause short.
export function poll(refresh, pause, { startsAtOnce = true } = {}) {
  let isDue = startsAtOnce;
  let wake = () => {};
  const hurry = () => {
    isDue = true;
    wake();
  };
  (async () => {
    for (let took = 0; ; ) {
      // A slow answer is asked for less often, so that open pages cannot keep the service busy.
      if (!isDue) await new Promise((resolve) => setTimeout((wake = resolve), Math.min(pause + 4 * took, 15_000)));
      isDue = false;
      if (document.hidden) continue;
      const began = performance.now();
      await refresh().then(
        () => failing.delete(refresh),
        (error) => {
          if (error instanceof Outdated) return;
          failing.add(refresh);
          if (!(error instanceof Unanswered)) reportError(error);
        },
      );
      took = performance.now() - began;
      document.getElementById("offline").hidden = failing.size === 0;
    }
  })();
  document.addEventListener("visibilitychange", hurry);
  return hurry;
}

class Unanswered extends Error {}
class Outdated extends Error {}

export async function get(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(30_000) }).catch(() => null);
  // The token or the role has changed, or the job is deleted, and the server has a page for each.
  if ([401, 403, 404].includes(response?.status)) {
    // This page's own action may be the cause. Its answer must not be lost, least of all a new token.
    if (!document.querySelector("[aria-busy], [data-shown-once]")) location.reload();
    throw new Outdated(url);
  }
  if (!response?.ok) throw new Unanswered(url);
  return response;
}
