// Runs the button that pauses or resumes the autopilot.
document.addEventListener("click", async ({ target, detail: clicks }) => {
  // The opposite button takes this one's place, so the second half of a double click would undo the first.
  if (!target.dataset?.autopilot || clicks > 1) return;
  const problem = byId("autopilot-problem");
  try {
    await post(`api/v1/autopilot/${target.dataset.autopilot}`);
    problem.textContent = "";
  } catch (error) {
    problem.textContent = error.message;
  }
  problem.hidden = !problem.textContent;
  refresh();
});
