const PAUSE_MS = 1000;

// Runs `refresh` again and again while the page can be seen, and says so on the page when it fails.
export async function poll(refresh) {
  for (;;) {
    if (!document.hidden) {
      const offline = document.getElementById("offline");
      await refresh().then(() => (offline.hidden = true), () => (offline.hidden = false));
    }
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  }
}

export async function get(url) {
  const response = await fetch(url);
  // The token has changed or the job is deleted, and the server has a page for each.
  if (response.status === 401 || response.status === 404) location.reload();
  if (!response.ok) throw new Error(`${url}: ${response.status}`);
  return response;
}
