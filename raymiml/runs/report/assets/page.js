const collator = new Intl.Collator(undefined, { numeric: true });

function keyOf(cell) {
  if (cell.classList.contains("undefined")) return null;
  return "value" in cell.dataset ? Number(cell.dataset.value) : cell.textContent;
}

function sortBy(heading, body) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const rows = [...body.rows].map((row) => [keyOf(row.cells[heading.cellIndex]), row]);
  rows.sort(([a], [b]) => {
    // Undefined is neither small nor large, so it goes last both ways.
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b));
  });
  body.replaceChildren(...rows.map(([, row]) => row));
}

for (const box of document.querySelectorAll(".sortable")) {
  const body = box.querySelector("tbody");
  for (const heading of box.querySelectorAll("th")) {
    heading.addEventListener("click", () => sortBy(heading, body));
  }
  box.querySelector("input").addEventListener("input", (event) => {
    const wanted = event.target.value.toLowerCase();
    for (const row of body.rows) row.hidden = !row.cells[0].textContent.toLowerCase().includes(wanted);
  });
}
