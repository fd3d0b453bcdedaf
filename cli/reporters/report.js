const byName = new Intl.Collator("en", { numeric: true }).compare;

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const cellOf = (row) => row.cells[heading.cellIndex];
  const rows = [...body.rows];
  const isFigure = rows.some((row) => cellOf(row).dataset.value);
  const first = isFigure ? "descending" : "ascending";
  const order = heading.ariaSort !== first ? first : isFigure ? "ascending" : "descending";
  const sign = order === "ascending" ? 1 : -1;
  rows.sort((a, b) => {
    if (!isFigure) return sign * byName(cellOf(a).textContent, cellOf(b).textContent);
    const [x, y] = [a, b].map((row) => cellOf(row).dataset.value);
    // An undefined figure goes last in either order.
    return x && y ? sign * (Number(x) - Number(y) || 0) : !x - !y;
  });
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = order;
  body.replaceChildren();
  for (const row of rows) body.append(row);
}

for (const button of document.querySelectorAll(".sortable th button")) {
  button.addEventListener("click", () => sortBy(button.parentElement));
}
for (const input of document.querySelectorAll("input[type=search]")) {
  input.addEventListener("input", () => {
    for (const row of input.parentElement.querySelector("tbody").rows) {
      row.hidden = !row.cells[0].textContent.toLowerCase().includes(input.value.toLowerCase());
    }
  });
}
