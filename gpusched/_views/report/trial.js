// One trial, over the page. The address names it, so a link to a trial can be passed on.
const dialog = byId("trial");

function addTable(parent, title, head, lines) {
  if (!lines.length) return;
  add(parent, "h3", title);
  const table = add(add(parent, "div", "", "scroll"), "table");
  const top = add(table, "tr");
  for (const name of head) add(top, "th", name);
  for (const cells of lines) {
    const line = add(table, "tr");
    for (const cell of cells) add(line, "td", cell);
  }
}

function addResult(body, number, trial) {
  const marks = new Set(["state", "cause", "standing"].map((name) => cellOf(number, name)));
  add(body, "h2", `Trial ${number}: ${[...marks].filter(Boolean).join(", ")}`);
  for (const [name, value] of cellsOf(number, /^(?=values?(_|$)|command$)/)) {
    add(body, "p", `${name.replace(/^values?_(?=\D)/, "").replace("values_", "objective ")}: ${value}`);
  }
  if (cellOf(number, "message")) add(body, "p", cellOf(number, "message"));
  if ("site" in trial) add(add(body, "p"), "code", details.texts[trial.site]);
  if ("advice" in trial) add(body, "p", details.texts[trial.advice], "edge");
  for (const [words, other] of [["It goes on from ", trial.replaces], ["It went on as ", trial.replacedBy]]) {
    if (rowOf.has(other)) addLink(add(body, "p", words), other, `trial ${other}`);
  }
}

function addCurves(body, trial) {
  if (trial.thinned) add(body, "p", "Points of its curves are left out.", "note");
  return (trial.curves ?? []).map(([name, x, y]) => {
    add(body, "h3", name ? `Curve of ${name}` : "Curve");
    const place = add(body, "div");
    place.style.height = "220px";
    const data = [{ x, y, mode: x.length < 30 ? "lines+markers" : "lines" }];
    return { place, data, layout: { showlegend: false, margin: { t: 24 }, xaxis: { title: { text: "step" } } } };
  });
}

function addTraceback(body, trial) {
  if (!trial.traceback) return;
  add(body, "h3", trial.attempts.at(-1)[0] ? `Traceback of attempt ${trial.failedAttempt}` : "Traceback");
  add(body, "pre", trial.traceback.map((index) => details.texts[index]).join(""), "traceback");
}

function addOutput(body, number, trial) {
  add(body, "h3", trial.outputIsCut ? "End of its output" : "Output");
  if (trial.output) add(body, "pre", trial.output, "output");
  else if (!trial.outputIsCut) add(body, "p", trial.unreadable?.[0] ?? "There is none.");
  add(add(body, "p", "The whole logs: ", "note"), "code", `gpusched logs ${number} ${dialog.dataset.folder}`);
}

function trialIn(hash) {
  return +hash.match(/^#trial-(\d+)$/)?.[1];
}

function showTrial() {
  const number = trialIn(location.hash);
  dialog.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  dialog.replaceChildren();
  if (!rowOf.has(number)) return dialog.close();
  const trial = details.trials[number] ?? {};
  const body = add(dialog, "div");
  add(body, "button", "Close", "close").onclick = () => dialog.close();
  addResult(body, number, trial);
  if (!cellOf(number, "command")) addTable(body, "Parameters", [], cellsOf(number, /^params_/));
  addTable(body, "Attributes", [], cellsOf(number, /^user_attrs_/));
  addTraceback(body, trial);
  const curves = addCurves(body, trial);
  addTable(body, "Attempts", ["attempt", "on", "started", "took", "peak memory", "end"],
    (trial.attempts ?? []).map(([index, on, started, ...rest]) =>
      [index, on, new Date(started * 1000).toLocaleString(), ...rest]));
  if (trial.attempts) addOutput(body, number, trial);
  else add(body, "p", "This run has not started it, so it has no logs here.", "note");
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
  dialog.querySelectorAll("pre").forEach((pre) => pre.scrollTo(0, pre.scrollHeight));
  curves.forEach(draw);
}

// An open trial is one step in the browser's history. Back closes it, and closing it goes back.
let wentBack = Promise.resolve();

async function openTrial(number) {
  await wentBack;
  if (Number.isNaN(trialIn(location.hash))) history.pushState({ isOwnStep: true }, "", `#trial-${number}`);
  else history.replaceState(history.state, "", `#trial-${number}`);
  showTrial();
}

dialog.onclose = () => {
  if (dialog.open || Number.isNaN(trialIn(location.hash))) return;
  if (history.state?.isOwnStep) {
    wentBack = new Promise((resume) => window.addEventListener("hashchange", resume, { once: true }));
    history.back();
  } else {
    history.replaceState(null, "", location.href.split("#")[0]);
  }
};

document.onclick = (event) => {
  const number = trialIn(event.target.closest("a")?.getAttribute("href") ?? "");
  if (Number.isNaN(number) || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  openTrial(number);
};

// Only a press beside the dialog closes it: dragging a selection out of it makes a click there too.
let pressedBeside = false;
dialog.onpointerdown = ({ target }) => {
  pressedBeside = target === dialog;
};
dialog.onclick = ({ target }) => {
  if (pressedBeside && target === dialog) dialog.close();
};
window.onhashchange = showTrial;
showTrial();
