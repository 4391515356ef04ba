"use strict";
// The plots. With filter.js, table.js and trial.js it forms one script.
// Users' text reaches the page through textContent only, and plotly through plain().
const { figures, columns, rows, details } = JSON.parse(byId("data").textContent);
const rowOf = new Map(rows.map((row) => [row[0], row]));
const dark = matchMedia("(prefers-color-scheme: dark)");

function byId(id) {
  return document.getElementById(id);
}

function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  if (className) element.className = className;
  return element;
}

function shown(value) {
  if (typeof value === "number" && !Number.isInteger(value)) return String(+value.toPrecision(6));
  return String(value ?? "");
}

function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// A trial's cells as [name, value], from the columns whose names match `start`, which is cut off.
function cellsOf(number, start) {
  const row = rowOf.get(number);
  return columns.flatMap((name, column) =>
    start.test(name) && row[column] !== null && row[column] !== "" ? [[name.replace(start, ""), row[column]]] : []);
}

function cellOf(number, name) {
  return rowOf.get(number)[columns.indexOf(name)];
}

const summaries = new Map();
function summaryOf(number) {
  if (!summaries.has(number)) {
    const values = cellsOf(number, /^values?(_|$)/).map(([, value]) => shown(value)).join(", ");
    const result = (cellOf(number, "state") === "complete" && values) || cellOf(number, "cause") || cellOf(number, "state");
    const params = cellOf(number, "command")
      ?? cellsOf(number, /^params_/).map(([name, value]) => `${name}=${shown(value)}`).join(", ");
    summaries.set(number, `Trial ${number}: ${result}<br>${plain(params.slice(0, 160))}`);
  }
  return summaries.get(number);
}

function draw({ place, data, layout }) {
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
  return Plotly.react(place, data, { showlegend: true, ...layout, template },
    { responsive: true, displaylogo: false, modeBarButtons });
}

async function drawAll() {
  for (const figure of figures.filter((figure) => figure.place)) {
    await new Promise((resume) => setTimeout(resume));  // the page answers between two plots
    const plot = await draw(figure);
    plot.removeAllListeners("plotly_click");
    plot.on("plotly_click", ({ points: [{ customdata: number }] }) => {
      if (rowOf.has(number)) openTrial(number);
    });
  }
  document.body.dataset.drawn = dark.matches ? "dark" : "light";
}

function makePlace(figure, earlier) {
  let section;
  if (figure.group) {
    figure.grid = earlier?.group === figure.group ? earlier.grid : null;
    if (!figure.grid) {
      const group = add(byId("figures"), "section");
      add(group, "h2", figure.group);
      add(group, "p", figure.groupNote, "note");
      figure.grid = add(group, "div", "", "grid");
    }
    section = add(figure.grid, "figure");
  } else {
    section = add(byId("figures"), "section");
  }
  add(section, figure.group ? "h3" : "h2", figure.title);
  if (figure.note) add(section, "p", figure.note, "note");
  if (figure.data.length) {
    figure.place = add(section, "div");
    figure.place.style.height = `${figure.layout.height ?? 320}px`;
  }
  if (figure.edge) add(section, "p", figure.edge, "edge");
}

figures.forEach((figure, index) => {
  makePlace(figure, figures[index - 1]);
  for (const trace of figure.data.filter((trace) => trace.customdata)) {
    const more = trace.hovertext;
    trace.hovertext = trace.customdata.map((number, n) => summaryOf(number) + (more ? `<br>${more[n]}` : ""));
    trace.hoverinfo ??= "text";
  }
});
dark.onchange = drawAll;
drawAll();
