// Sorting, search and paging for the tables of blocks.html.
const searchTerms = (words) => words.toLowerCase().split(/\s+/).filter(Boolean);

// Only names are searched. Other words, such as the region that resolves a kernel, are in some rows and not in others.
function hasTerms(row, terms) {
  const names = () => [...row.querySelectorAll("td.name")].map((cell) => cell.textContent).join(" ").toLowerCase();
  return terms.every((term) => (row.names ??= names()).includes(term));
}

for (const box of document.querySelectorAll(".table")) {
  const FIRST = 15, MORE = 200, NARROW = 760, scroller = box.querySelector(".scroll");
  const body = box.querySelector("tbody"), heads = [...box.querySelectorAll("th")], given = [...body.rows];
  const search = element("input", { type: "search", placeholder: "Search names", "aria-label": "Search this table", autocomplete: "off" });
  const status = element("output", { class: "remark" }), more = element("button", { type: "button" }, "Show more");
  const collator = new Intl.Collator("en", { numeric: true });
  let rows = given, limit = FIRST;

  // A folded table of the same section may have what is sought, as that of kernels by region has a region's name.
  const elsewhere = element("span"), folded = [...(box.closest("section")?.querySelectorAll("details.more:has(.table)") ?? [])];
  const lead = (other, terms) => {
    const count = other.contains(box) ? 0 : [...other.querySelectorAll("tbody tr")].filter((row) => hasTerms(row, terms)).length;
    const made = element("button", { type: "button" }, `${counted(count)} in “${other.querySelector("summary").textContent}”`);
    made.onclick = () => {
      const field = other.querySelector("input");
      other.open = true;
      other.scrollIntoView();
      if (!field) return;
      field.value = search.value;
      field.oninput();
      field.focus({ preventScroll: true });
    };
    return count ? [made] : [];
  };

  const show = () => {
    const terms = searchTerms(search.value);
    const flat = terms.length > 0 || rows !== given;
    let found = 0;
    for (const row of rows) {
      const matches = hasTerms(row, terms);
      // Left as given, a tree shows its costliest rows rather than its first.
      row.hidden = !matches || (flat ? found : Number(row.dataset.p)) >= limit;
      found += matches;
    }
    box.classList.toggle("flat", flat);
    more.hidden = found <= limit;
    const what = terms.length ? (found === 1 ? "match" : "matches") : "rows";
    status.value = found > limit ? `${counted(limit)} of ${counted(found)} ${what}` : terms.length ? `${counted(found)} ${what}` : "";
    more.parentNode.hidden = !status.value;
    elsewhere.replaceChildren(...(terms.length ? folded.flatMap((other) => lead(other, terms)) : []));
    fit();
  };

  // On a narrow screen, a table that does not fit gives each row several lines, rather than cut its numbers.
  const fit = () => {
    box.classList.remove("stacked");
    if (scroller.scrollWidth <= scroller.clientWidth + 1 || box.clientWidth > NARROW) return;
    box.classList.add("stacked");
    for (const row of given) if (!row.hidden) heads.forEach((head, n) => (row.cells[n].dataset.title = head.textContent));
  };

  // A click sorts, a second reverses, and a third restores the given order. Missing figures always come last.
  heads.forEach((head, column) => {
    const words = head.classList.contains("words");
    const orders = words ? ["ascending", "descending"] : ["descending", "ascending"];
    head.onclick = () => {
      const order = orders[orders.indexOf(head.getAttribute("aria-sort")) + 1], sign = order === "ascending" ? 1 : -1;
      for (const other of heads) other.removeAttribute("aria-sort");
      rows = given;
      if (order) {
        head.setAttribute("aria-sort", order);
        const key = (cell) => (words ? cell.textContent : Number(cell.dataset.k));
        const compare = words ? (a, b) => sign * collator.compare(a, b) : (a, b) => isNaN(a) - isNaN(b) || sign * (a - b) || 0;
        rows = given.map((row) => [key(row.cells[column]), row]).sort((a, b) => compare(a[0], b[0])).map((pair) => pair[1]);
      }
      body.append(...rows);
      show();
    };
  });

  search.oninput = show;
  more.onclick = () => {
    const next = rows.filter((row) => row.hidden);
    limit += MORE;
    show();
    const first = more.hidden && next.find((row) => !row.hidden); // takes the focus of the button that has gone
    if (!first) return;
    first.tabIndex = -1;
    first.focus({ preventScroll: true });
  };
  if (given.length > 8 && box.querySelector("td.name")) box.prepend(element("div", { class: "tools" }, search, elsewhere));
  scroller.after(element("div", { class: "tools" }, more, status));
  box.classList.toggle("few", given.length <= 4);
  show();
  onWidth(box, fit);
}
