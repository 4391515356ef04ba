// Reads what is typed in the table's filter.
const COMPARISONS = {
  "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b,
};
const STATES = {
  complete: "complete", completed: "complete", finished: "complete", pruned: "pruned",
  stopped: "pruned", "stopped early": "pruned", failed: "failed", fail: "failed",
  failure: "failed", failures: "failed", running: "running", interrupted: "interrupted",
};
const VALUE = String.raw`"[^"]*"|'[^']*'|[^\s,<>=]+`;
const RELATION = "<=|>=|!=|==|<|>|=|:";
const WORD_END = String.raw`(?=[\s,]|$)`;

class NotUnderstood extends Error {}

// Each column goes by its heading, and by the heading without its kind: "params_lr" and "lr".
const columnsByName = new Map();
columns.forEach((heading, column) => {
  const short = heading.replace(/^(params|metrics|user_attrs|values?)_/, "");
  const others = heading === "number" ? ["trial"] : heading.startsWith("value_") ? ["value"] : [];
  for (const name of new Set([heading, short, ...others].map((name) => name.toLowerCase()))) {
    if (name) columnsByName.set(name, [...(columnsByName.get(name) ?? []), column]);
  }
});
const NAME = anyOf([...columnsByName.keys()]);

function anyOf(texts) {
  const longestFirst = [...texts].sort((a, b) => b.length - a.length);
  return longestFirst.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
}

function numeric(value) {
  return value === "inf" ? Infinity : value === "-inf" ? -Infinity : value;
}

function unquoted(text) {
  return text.replace(/^(["'])(.*)\1$/, "$2");
}

function equals(cell, word) {
  if (typeof cell !== "number") return shown(cell).toLowerCase() === word;
  return word !== "" && (cell === +word || +shown(cell) === +word);
}

function someCell(among, holds) {
  return (row) => among.some((column) => row[column] !== null && holds(row[column]));
}

function columnsLike(pattern) {
  return [...columns.keys()].filter((column) => pattern.test(columns[column]));
}

// A number at either end of the text must be whole, or "GPU 1" would find GPU 10.
function hasText(text, among = columnsLike(/^(?!datetime_start$)/)) {
  const [before, after] = [/^\d/, /\d$/].map((digit) => digit.test(text));
  const pattern = new RegExp((before ? "(?<![\\d.])" : "") + anyOf([text]) + (after ? "(?!\\.?\\d)" : ""), "i");
  return someCell(among, (cell) => typeof cell !== "number" && pattern.test(cell));
}

function comparison(name, relation, value) {
  const among = columnsByName.get(name);
  const wanted = name === "state" ? STATES[unquoted(value)] ?? unquoted(value) : unquoted(value);
  if (relation === "!=") return someCell(among, (cell) => !equals(cell, wanted));
  if (!(relation in COMPARISONS)) return someCell(among, (cell) => equals(cell, wanted));
  const limit = +numeric(wanted);
  if (Number.isNaN(limit)) throw new NotUnderstood(`${relation} needs a number, and "${wanted}" is none`);
  if (!rows.some(someCell(among, (cell) => typeof numeric(cell) === "number"))) {
    throw new NotUnderstood(`${name} holds no numbers, so use = or !=`);
  }
  return someCell(among, (cell) => typeof numeric(cell) === "number" && COMPARISONS[relation](numeric(cell), limit));
}

function noSuchColumn(name) {
  throw new NotUnderstood(`no column is named "${name}"`);
}

function word(text) {
  if (text === "or" || text === "not") throw new NotUnderstood(`the filter has no "${text}"; all conditions must hold`);
  if (Number.isNaN(+text)) return hasText(unquoted(text).replace(/^\[(.*)\]$/, "$1"));
  return someCell(columnsLike(/^(number$|values?(_|$)|params_)/), (cell) => equals(cell, text));
}

// Each rule has a pattern, and makes a test of a row from what it captured. The first to match counts.
const RULES = [
  [`(?:trials? +#?|#)(\\d+(?:[ ,]+(?:and +)?(?:trial +#?|#)\\d+)*):?${WORD_END}`,
    (numbers) => (row) => numbers.match(/\d+/g).map(Number).includes(row[0])],
  [`(${NAME}) *(${RELATION}) *(${VALUE})${WORD_END}`, comparison],
  [`(?:on +)?([cg]pu) *(\\d+(?: mig \\d+)?)${WORD_END}`,
    (kind, number) => hasText(`${kind} ${number}`, columnsLike(/^device$/))],
  [`(${anyOf(Object.keys(STATES))})(?: trials?)?${WORD_END}`, (state) => comparison("state", "=", state)],
  [`(${NAME}) +(-?[\\d.]+(?:e[+-]?\\d+)?)${WORD_END}`, (name, value) => comparison(name, "=", value)],
  [`(?:${NAME}) *(?:${RELATION})\\S*|[<>=!]\\S*|[-\\d.e]+ *[<>=]\\S*`, () => {
    throw new NotUnderstood("write a condition as a column, one of < <= > >= = != and a value");
  }],
  ["([^\\s,<>=!\"']+) *(?:[<>=]|!=)", noSuchColumn],
  [`and${WORD_END}`, () => () => true],
  [`("[^"]*"|[^\\s,]+)`, word],
].map(([pattern, testOf]) => [new RegExp(`^(?:${pattern})[\\s,]*`), testOf]);

// The filter's conditions, as [text, test].
function conditionsOf(typed) {
  const conditions = [];
  for (let rest = typed.replace(/^[\s,]+/, ""); rest;) {
    const [pattern, testOf] = RULES.find(([pattern]) => pattern.test(rest));
    const [text, ...parts] = rest.match(pattern);
    conditions.push([text.replace(/[\s,]+$/, ""), testOf(...parts)]);
    rest = rest.slice(text.length);
  }
  return conditions;
}

// The rows that meet all conditions, or else those whose message holds the whole text.
// Where there are none, `remark` says why.
function filtered(text) {
  const typed = text.toLowerCase().trim().replaceAll("≠", "!=").replaceAll("≤", "<=").replaceAll("≥", ">=");
  let remark;
  try {
    const conditions = conditionsOf(typed);
    const matching = rows.filter((row) => conditions.every(([, holds]) => holds(row)));
    if (matching.length || !conditions.length) return { matching };
    const unmet = conditions.find(([, holds]) => !rows.some(holds));
    remark = unmet ? `No trial matches "${unmet[0]}".` : "No trial meets all the conditions.";
  } catch (error) {
    if (!(error instanceof NotUnderstood)) throw error;
    remark = `Not understood: ${error.message}.`;
  }
  return { matching: rows.filter(hasText(typed, columnsLike(/^(message|command)$/))), remark };
}
