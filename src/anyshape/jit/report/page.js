// A click on a line marks all that came from the same line of source, and brings it into view in each pane.
document.addEventListener("click", (event) => {
  const clicked = event.target.closest("[data-line]");
  if (!clicked) return;
  event.preventDefault();
  const program = clicked.closest(".program");
  for (const line of program.querySelectorAll(".marked")) line.classList.remove("marked");
  for (const pane of program.querySelectorAll(".pane")) {
    const lines = pane.querySelectorAll(`[data-line="${clicked.dataset.line}"]`);
    for (const line of lines) line.classList.add("marked");
    if (lines.length && !pane.contains(clicked)) {
      const offset = lines[0].getBoundingClientRect().top - pane.getBoundingClientRect().top;
      pane.scrollTop += offset - pane.clientHeight / 3;
    }
  }
  if (!clicked.closest(".pane")) program.querySelector(".panes").scrollIntoView({ block: "nearest" });
});
