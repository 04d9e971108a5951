// This script runs the kill switch's form, its confirmation dialog, and the buttons on a switch that is on.
const form = byId("flip-form");

function readRequest() {
  const { level, reason, seconds, share, status, start } = form.elements;
  const parts = [...form.querySelectorAll("[data-scope]")];
  return {
    level: level.value,
    scope: Object.fromEntries(parts.map((input) => [input.dataset.scope, input.value.trim()])),
    reason: reason.value,
    seconds: Number(seconds.value),
    ...startOf(start),
    ...(level.value === "shed" && { share: share.value / 100, status: Number(status.value) }),
  };
}

const levelTitle = () => form.querySelector("[name=level]:checked").dataset.title;

function showPreview(holder, preview) {
  const { enforcing, pending, total, unreached, text } = preview.enforcers;
  const whole = total === 1 ? "The one process that it covers can apply it." : `All ${total} processes that it covers can apply it.`;
  const reach = !enforcing ? text[0].toUpperCase() + text.slice(1) : enforcing === total && !unreached.length ? whole : `It would be ${text}`;
  const lines = [
    [preview.text, ""],
    [reach, enforcing || pending ? "muted small" : "problem"],
    ...preview.warnings.map((warning) => [warning, "caution small"]),
  ];
  showLines(holder, lines);
}

const element = (name, properties, ...children) => {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
};

// The parts of a sentence between backticks are commands, which wrap only between their words.
function withCommands(sentence) {
  const words = (command) => command.split(/( )/).map((word) => (word === " " ? word : element("span", {}, word)));
  return sentence.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", { className: "command" }, ...words(part)) : part));
}

function showLines(holder, lines) {
  const paragraphs = lines.map(([text, className]) => element("p", { className }, ...withCommands(text)));
  if (holder.textContent !== paragraphs.map((each) => each.textContent).join("")) holder.replaceChildren(...paragraphs);
}

// An operator whose scope does not allow the switch sees why, in place of the button.
function offerButton(refusal) {
  byId("flip-button").hidden = Boolean(refusal);
  byId("flip-refusal").hidden = !refusal;
  byId("flip-refusal").querySelector("span").textContent = refusal;
}

async function updateForm() {
  const request = readRequest();
  byId("shed-options").hidden = byId("shed-options").disabled = request.level !== "shed";
  if (byId("flip-button")) byId("flip-button").textContent = `${levelTitle()}…`;
  if (!byId("flip").open || (request.level === "shed" && !form.elements.share.validity.valid)) return;
  const stillAsked = () => JSON.stringify(request) === JSON.stringify(readRequest());
  try {
    const preview = await post("api/v1/switches/preview", request);
    if (!stillAsked()) return;
    showPreview(byId("preview"), preview);
    byId("scope-name").textContent = preview.scope_name;
    if (byId("flip-button")) offerButton(preview.refusal);
  } catch (error) {
    if (stillAsked()) showLines(byId("preview"), [[`There is no preview. ${error.message}`, "problem"]]);
  }
}

// The form follows the hub's suggestion, such as the next layer of an incident, until the user edits it.
let edited = false;
let wasOpen = byId("flip")?.open;

function fill({ level, scope, reason }) {
  form.elements.level.value = level;
  for (const input of form.querySelectorAll("[data-scope]")) input.value = scope[input.dataset.scope];
  const field = form.elements.reason;
  if (field.value === field.defaultValue && field !== document.activeElement) field.value = field.defaultValue = reason;
}

function followOffer() {
  const offer = byId("offer").dataset;
  if (!edited && !byId("confirm").open) fill(JSON.parse(offer.current));
  if ("open" in offer && !wasOpen) byId("flip").open = true;
  wasOpen = "open" in offer;
  updateForm();
}

function takeOffer(button) {
  fill(JSON.parse(button.dataset.offer));
  // A shed needs its share chosen, so only the other levels go straight to the confirmation.
  if ("ask" in button.dataset && form.elements.level.value !== "shed" && form.elements.reason.value) return askToConfirm();
  byId("flip").open = edited = true;
  updateForm();
  form.elements.share.focus();
}

// For the riskiest switches, return a word that the user must type to confirm, and the reason for asking.
function confirmationWord(request, preview) {
  if (request.level === "shed") return ["shed", "This refuses real users' calls."];
  if (preview.fleet_wide) return ["fleet", "This reaches every service and every target."];
  if (preview.environments.length > 1) return ["all", `This reaches several environments: ${preview.environments.join(", ")}.`];
  return ["", ""];
}

async function askToConfirm() {
  const request = readRequest();
  const from = request.starts_at ? `, from ${request.starts_at.replace("T", " ").replace("Z", " UTC")}` : "";
  const title = `${levelTitle()} for ${form.elements.seconds.selectedOptions[0].text}${from}?`;
  let preview;
  try {
    preview = await post("api/v1/switches/preview", request);
  } catch (error) {
    return showRefusal(error);
  }
  if (preview.refusal) return showRefusal({ message: preview.refusal });
  const [word, why] = confirmationWord(request, preview);
  byId("confirm-title").textContent = title;
  byId("confirm-button").textContent = from ? "Schedule it" : "Turn it on";
  byId("confirm-scope").textContent = `For ${preview.scope_name}.`;
  showPreview(byId("confirm-preview"), preview);
  byId("confirm-ask").textContent = `${why} Type “${word}” to go on.`;
  byId("confirm-more").hidden = !word;
  byId("confirm-word").value = byId("confirm-problem").textContent = "";
  const typed = () => (byId("confirm-button").disabled = byId("confirm-word").value.trim().toLowerCase() !== word);
  byId("confirm-word").oninput = typed;
  typed();
  byId("confirm-form").onsubmit = (submitted) => {
    submitted.preventDefault();
    flip({ ...request, confirm: preview.environments.length > 1 });
  };
  if (!byId("confirm").open) byId("confirm").showModal();
  byId(word ? "confirm-word" : "confirm-button").focus();
}

async function flip(request) {
  byId("confirm-button").disabled = true;
  try {
    const made = await post("api/v1/switches", request);
    byId("confirm").close();
    byId("flip").open = edited = false;
    clearStart(form.elements.start);
    await refresh();
    // If the user changed the scope, the new switch may not be shown on this page.
    if (byId(`switch-${made.id}`)) byId(`switch-${made.id}`).focus();
    else if (byId("lost").hidden) location.assign(root);
  } catch (error) {
    if (error.status === 401) showRefusal(error);
    byId("confirm-problem").textContent = error.message;
    byId("confirm-button").disabled = false;
  }
}

// A refusal stays until it is dismissed, outside the part that is refreshed, because the switch's card may be gone.
function showRefusal({ message, status }) {
  byId("refusal")?.remove();
  const dismiss = element("button", { onclick: () => byId("refusal").remove() }, "Dismiss");
  const text = element("p", { className: "problem" }, message);
  document.body.append(element("div", { id: "refusal", className: "card critical", role: "alert" }, text, dismiss));
  if (status === 401) location.assign(signInAddress()); // That page says why, and that nothing was changed.
}

// A change that someone else made just before a click has not been read yet. So a click refers to the revision that was
// on the screen this long ago, and the hub refuses it if the switch has changed since.
const READING_MS = 2000;
const revisionsRead = new Map();
const shownSwitches = () => [...document.querySelectorAll("[data-switch]")].map((card) => ({ ...card.dataset }));
let changing = false;

function markRead(switches) {
  for (const { switch: id, revision } of switches) revisionsRead.set(id, Math.max(revision, revisionsRead.get(id) ?? 0));
}

markRead(shownSwitches());
document.addEventListener("refreshed", () => setTimeout(markRead, READING_MS, shownSwitches()));

// Cards come, go and grow, so a button can slide under a pointer that was aimed at another. Each button that moves
// leaves its old place here for a moment, and a click there on any other button is refused.
const buttonPlaces = () => [...document.querySelectorAll("[data-switch] button")].map((button) => ({ id: button.id, box: button.getBoundingClientRect() }));
const vacated = new Set();
let places = buttonPlaces();

function noteMoves() {
  const before = places;
  places = buttonPlaces();
  for (const old of before) {
    if (places.some(({ id, box }) => id === old.id && box.x === old.box.x && box.y === old.box.y)) continue;
    vacated.add(old);
    setTimeout(() => vacated.delete(old), READING_MS);
  }
}

function wasAimedElsewhere(button, { clientX: x, clientY: y }) {
  return [...vacated].some(({ id, box }) => id !== button.id && box.left <= x && x <= box.right && box.top <= y && y <= box.bottom);
}

document.addEventListener("refreshed", noteMoves);
for (const name of ["scroll", "resize"]) addEventListener(name, () => (places = buttonPlaces()));

async function change(button) {
  const { switch: id, revision } = button.closest("[data-switch]").dataset;
  const { action } = button.dataset;
  changing = true;
  try {
    const detail = action === "extend" ? { seconds: 3600 } : { now: "now" in button.dataset };
    await post(`api/v1/switches/${id}/${action}`, { ...detail, revision: revisionsRead.get(id) ?? Number(revision) });
    byId("refusal")?.remove();
  } catch (error) {
    showRefusal(error);
  }
  await refresh();
  markRead(shownSwitches().filter((shown) => shown.switch === id));
  // The user expects their own change to move this card's buttons, but not another card to take its place.
  for (const old of vacated) if (old.id.endsWith(id) && byId(`switch-${id}`)) vacated.delete(old);
  changing = false;
}

document.addEventListener("click", (click) => {
  const { target, detail: clicks } = click;
  if (target.dataset?.offer) takeOffer(target);
  // The buttons move after the first click, so the second half of a double click could hit a different one.
  if (!target.dataset?.action || changing || clicks > 1) return;
  const isByKeyboard = clicks === 0;
  if (isByKeyboard || !wasAimedElsewhere(target, click)) change(target);
  else showRefusal({ message: "The page moved just before your click, so nothing was changed. Look again first." });
});

if (form) {
  form.addEventListener("input", () => {
    edited = true;
    updateForm();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    // A second press of Enter can reach the button just as the form closes after the first.
    if (byId("flip-button") && byId("flip").open) askToConfirm();
  });
  byId("flip").addEventListener("toggle", updateForm);
  byId("confirm-cancel").addEventListener("click", () => byId("confirm").close());
  document.addEventListener("refreshed", followOffer);
  updateForm();
}
