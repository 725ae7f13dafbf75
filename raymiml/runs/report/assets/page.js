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
    // A setting may be a number in one row and "auto" in another. Numbers come first.
    if (typeof a !== typeof b) return typeof a === "number" ? -sign : sign;
    return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
  });
  body.replaceChildren(...rows.map(([, row]) => row));
}

// A long id or file name goes on in the next line after a separator, and not within a word.
for (const name of document.querySelectorAll("h1, .name, p, td.text, .about div, .question strong")) {
  for (const text of [...name.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE)) {
    const pieces = text.data.split(/(?<=\S{8}[/\\_.])(?=\p{L}|(?<!\.)\d)/u);
    if (pieces.length > 1) text.replaceWith(...pieces.flatMap((piece) => [document.createElement("wbr"), piece]).slice(1));
  }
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
