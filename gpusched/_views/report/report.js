"use strict";
// Users' text reaches the page through textContent only.
const { figures, columns, rows } = JSON.parse(document.getElementById("data").textContent);
const PAGE = 100;
const dark = matchMedia("(prefers-color-scheme: dark)");

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function draw(figure) {
  const colour = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();
  const axis = { gridcolor: colour("--rule"), zeroline: false, automargin: true };
  const template = {
    data: { bar: [{ marker: { line: { color: colour("--page") } } }] },
    layout: {
      paper_bgcolor: colour("--page"),
      plot_bgcolor: colour("--page"),
      font: { color: colour("--ink"), family: "system-ui, sans-serif" },
      margin: { l: 64, r: 16, t: 36, b: 44 },
      legend: { orientation: "h", yanchor: "bottom", y: 1.01 },
      hovermode: "closest",
      xaxis: axis,
      yaxis: axis,
    },
  };
  const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
  return Plotly.react(figure.place, figure.data, { ...figure.layout, template, showlegend: true },
    { responsive: true, displaylogo: false, modeBarButtons });
}

async function drawAll() {
  for (const figure of figures) {
    await new Promise((resume) => setTimeout(resume));  // the page answers between two plots
    await draw(figure);
  }
  document.body.dataset.drawn = dark.matches ? "dark" : "light";
}

const view = { column: 0, sign: 1, page: 0, rows };

function shown(value) {
  if (typeof value === "number" && !Number.isInteger(value)) return String(+value.toPrecision(6));
  return String(value ?? "");
}

function compare(a, b) {
  if (a === null || b === null) return (a === null) - (b === null);  // last, either way
  const [x, y] = [a, b].map((v) => (v === "inf" ? Infinity : v === "-inf" ? -Infinity : v));
  if (typeof x !== typeof y) return typeof x < typeof y ? -1 : 1;
  return view.sign * ((x > y) - (x < y));
}

function arrange() {
  const wanted = document.getElementById("filter").value.toLowerCase();
  view.rows = rows
    .filter((row) => !wanted || row.some((cell) => shown(cell).toLowerCase().includes(wanted)))
    .sort((a, b) => compare(a[view.column], b[view.column]));
  document.querySelectorAll("#trials th").forEach((th, column) => {
    const order = view.sign > 0 ? "ascending" : "descending";
    th.setAttribute("aria-sort", column === view.column ? order : "none");
  });
  turnTo(0);
}

function turnTo(page) {
  view.page = page;
  const body = document.querySelector("#trials tbody");
  const [first, count] = [page * PAGE, view.rows.length];
  const end = Math.min(count, first + PAGE);
  body.replaceChildren();
  for (const row of view.rows.slice(first, end)) {
    const line = add(body, "tr");
    for (const cell of row) add(line, "td", shown(cell));
  }
  document.getElementById("range").textContent = count ? `${first + 1} to ${end} of ${count}` : "No trials";
  document.getElementById("previous").disabled = page === 0;
  document.getElementById("next").disabled = end === count;
}

columns.forEach((name, column) => {
  add(add(document.querySelector("#trials thead tr"), "th"), "button", name).onclick = () => {
    view.sign = view.column === column ? -view.sign : 1;
    view.column = column;
    arrange();
  };
});
document.getElementById("filter").oninput = arrange;
document.getElementById("previous").onclick = () => turnTo(view.page - 1);
document.getElementById("next").onclick = () => turnTo(view.page + 1);
arrange();

for (const figure of figures) {
  const section = add(document.getElementById("figures"), "section");
  add(section, "h2", figure.title);
  if (figure.note) add(section, "p", figure.note).className = "note";
  figure.place = add(section, "div");
  figure.place.style.height = `${figure.layout.height ?? 320}px`;
}
dark.onchange = drawAll;
drawAll();
