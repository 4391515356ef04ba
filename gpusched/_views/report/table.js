// The table of trials.
const PAGE = 100;
const view = { column: 0, sign: 1, page: 0, rows, remark: "" };

function compare(a, b) {
  if (a === null || b === null) return (a === null) - (b === null);  // last, either way
  const [x, y] = [a, b].map(numeric);
  if (typeof x !== typeof y) return typeof x < typeof y ? -1 : 1;
  return view.sign * ((x > y) - (x < y));
}

function arrange() {
  const { matching, remark } = filtered(byId("filter").value);
  view.rows = matching.sort((a, b) => compare(a[view.column], b[view.column]));
  view.remark = remark;
  document.querySelectorAll("#trials th").forEach((th, column) => {
    const order = view.sign > 0 ? "ascending" : "descending";
    th.setAttribute("aria-sort", column === view.column ? order : "none");
  });
  turnTo(0);
}

function addLink(parent, number, text = number) {
  add(parent, "a", text).href = `#trial-${number}`;
}

function turnTo(page) {
  view.page = page;
  const body = document.querySelector("#trials tbody");
  const [first, count] = [page * PAGE, view.rows.length];
  const end = Math.min(count, first + PAGE);
  body.replaceChildren();
  for (const [number, ...cells] of view.rows.slice(first, end)) {
    const line = add(body, "tr", "", cellOf(number, "standing"));
    addLink(add(line, "td"), number);
    for (const cell of cells) add(line, "td", shown(cell));
    line.onclick = ({ target }) => {
      if (target.tagName !== "A" && getSelection().isCollapsed) openTrial(number);
    };
  }
  byId("range").textContent = count ? `${first + 1} to ${end} of ${count}` : view.remark || "No trials";
  byId("previous").disabled = page === 0;
  byId("next").disabled = end === count;
}

columns.forEach((name, column) => {
  add(add(document.querySelector("#trials thead tr"), "th"), "button", name).onclick = () => {
    view.sign = view.column === column ? -view.sign : 1;
    view.column = column;
    arrange();
  };
});
byId("filter").oninput = arrange;
byId("previous").onclick = () => turnTo(view.page - 1);
byId("next").onclick = () => turnTo(view.page + 1);
arrange();
