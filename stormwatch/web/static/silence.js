// This script runs the forms that acknowledge a storm and add a silence, and the button that ends one.
async function submitForm(submitted, send) {
  const [problem, button] = [submitted.querySelector(".problem"), submitted.querySelector("button")];
  button.disabled = true;
  try {
    await send(submitted);
    problem.textContent = "";
  } catch (error) {
    problem.textContent = error.message;
    if (error.status === 401) showRefusal(error);
  }
  button.disabled = false;
}

async function acknowledge(submitted) {
  await post(`api/v1/storms/${encodeURIComponent(submitted.dataset.acknowledge)}/ack`, { note: submitted.elements.note.value });
  submitted.reset();
  await refresh();
}

async function addSilence(submitted) {
  const { reason, seconds, start, confirm } = submitted.elements;
  const scope = Object.fromEntries([...submitted.querySelectorAll("[data-part]")].map((input) => [input.dataset.part, input.value.trim()]));
  const tick = confirm.closest("label");
  let made;
  try {
    if (!confirm.checked && [scope.service, scope.target, scope.model].every((name) => name === "*")) {
      throw Object.assign(new Error("This silences every service and every target. Name one, or tick the box below."), { status: 409 });
    }
    made = await post("api/v1/silences", { scope, reason: reason.value, seconds: Number(seconds.value), ...startOf(start), confirm: confirm.checked });
  } catch (error) {
    if (error.status === 409) tick.hidden = false;
    error.message = error.message.replace("confirm it (--yes)", "tick the box below");
    throw error;
  }
  submitted.reset();
  clearStart(start);
  tick.hidden = true;
  byId("silence").open = false;
  await refresh();
  // If the user changed the scope, the new silence may not be shown on this page.
  if (byId(`silence-${made.id}`)) byId(`silence-${made.id}`).focus();
  else if (byId("lost").hidden) location.assign(new URL("maintenance", root));
}

document.addEventListener("submit", (event) => {
  const { target } = event;
  const send = target.dataset.acknowledge ? acknowledge : target.id === "silence-form" && addSilence;
  if (!send) return;
  event.preventDefault();
  submitForm(target, send);
});

document.addEventListener("click", async ({ target, detail: clicks }) => {
  // The list moves up after the first click, so the second half of a double click could hit another silence.
  if (!target.dataset?.endSilence || clicks > 1) return;
  await post(`api/v1/silences/${target.dataset.endSilence}/end`).catch(showRefusal);
  refresh();
});
