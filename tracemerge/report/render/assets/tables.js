// Sorting, search and paging for the tables of blocks.html.
for (const box of document.querySelectorAll(".table")) {
  const FIRST = 15, MORE = 200, NARROW = 760, scroller = box.querySelector(".scroll");
  const body = box.querySelector("tbody"), heads = [...box.querySelectorAll("th")], given = [...body.rows];
  const search = element("input", { type: "search", placeholder: "Search names", "aria-label": "Search this table", autocomplete: "off" });
  const status = element("output", { class: "remark" }), more = element("button", { type: "button" }, "Show more");
  const collator = new Intl.Collator("en", { numeric: true });
  let rows = given, limit = FIRST, names;

  const show = () => {
    const terms = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const flat = terms.length > 0 || rows !== given;
    if (terms.length) {
      const words = (row) => [...row.querySelectorAll(".words")].map((cell) => cell.textContent).join(" ");
      names ??= new Map(given.map((row) => [row, words(row).toLowerCase()]));
    }
    let found = 0;
    for (const row of rows) {
      const matches = terms.every((term) => names.get(row).includes(term));
      // Left as given, a tree shows its costliest rows rather than its first.
      row.hidden = !matches || (flat ? found : Number(row.dataset.p)) >= limit;
      found += matches;
    }
    box.classList.toggle("flat", flat);
    more.hidden = found <= limit;
    const what = terms.length ? (found === 1 ? "match" : "matches") : "rows";
    status.value = found > limit ? `${counted(limit)} of ${counted(found)} ${what}` : terms.length ? `${counted(found)} ${what}` : "";
    more.parentNode.hidden = !status.value;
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
  if (given.length > 8 && box.querySelector("td.words:first-child")) box.prepend(element("div", { class: "tools" }, search));
  scroller.after(element("div", { class: "tools" }, more, status));
  box.classList.toggle("few", given.length <= 4);
  show();
  onWidth(box, fit);
}
