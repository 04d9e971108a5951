// Every page loads this script. It sends requests to the hub, and handles the links to sign in and out.
const root = new URL(document.body.dataset.root, location);
const byId = (id) => document.getElementById(id);

async function post(path, body = {}) {
  let reply, answer;
  try {
    reply = await fetch(new URL(path, root), {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-Stormwatch-Page": "1" },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(15000),
    });
    answer = await reply.json();
  } catch {
    throw new Error("No answer from the hub, so this may or may not have been done. It is safe to try again.");
  }
  if (!reply.ok) throw Object.assign(new Error(answer.error), { status: reply.status });
  return answer;
}

// A start is typed in UTC. The hint beside it gives the same moment on the user's own clock, so that a slip shows.
const startOf = (input) => (input?.value ? { starts_at: `${input.value}Z` } : {});

function showStartHint(input) {
  const hint = input.parentElement.querySelector("[data-start-hint]");
  hint.dataset.startHint ||= hint.textContent;
  const own = new Date(`${input.value}Z`).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
  hint.textContent = input.value ? `On your clock, that is ${own}.` : hint.dataset.startHint;
}

document.addEventListener("input", ({ target }) => target.name === "start" && showStartHint(target));

function clearStart(input) {
  if (!input) return;
  input.value = "";
  showStartHint(input);
}

const signInAddress = () => new URL(`sign-in?${new URLSearchParams({ next: location.pathname + location.search })}`, root);
for (const link of document.querySelectorAll("[data-sign-in]")) link.href = signInAddress();

byId("sign-out")?.addEventListener("click", () => post("sign-out").finally(() => location.reload()));
