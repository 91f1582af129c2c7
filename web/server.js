// Requests to the pack's routes on ComfyUI's server.
import { api } from "../../scripts/api.js";

/** A GET, or with a `body` a POST. It throws the server's own message, or says that the server does not answer. */
export async function ask(route, body, options = {}) {
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await api.fetchApi(`/parallel_dit/${route}`, { ...post, ...options }).catch(() => {
    throw new Error("The ComfyUI server does not answer. Check that it is running.");
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  throw new Error(answer?.error ?? `The server answered ${response.status}. Restart ComfyUI, and look at its log.`);
}
