// A table and a scatter of the same rows. Sorting, filtering and hovering act on both.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const columns = data.columns;
const everyRow = columns[0].values.map((_, row) => row);
const STEP = 100; // rows that the table adds at a time
const state = { sort: null, descending: false, filters: new Map(), most: STEP, rows: [] };

// Users' text goes into the page as text nodes, and into Plotly with its markup escaped.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
const escaped = (text) => text.replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);

function written(value) {
  if (typeof value !== "number") return value ?? "";
  const whole = Number.isInteger(value) || Math.abs(value) >= 1000;
  const digits = whole ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return value.toLocaleString("en-US", digits);
}

const columnNamed = (key) => columns.find((column) => column.key === key);
const isUsable = (row) => ["valid", "fits"].every((key) => columnNamed(key)?.values[row] !== "no");
const shownColumns = () => columns.filter((column) => column.shown || byId("all-columns").checked);

// Returns the test that a filter's text stands for, or null if it is not one.
function parseFilter(column, text) {
  if (!column.numeric) return (value) => value.toLowerCase().includes(text.toLowerCase());
  const plain = text.replace(/[\s,]/g, "");
  const [, sign, rest] = plain.match(/^(<=|>=|!=|<|>|=|)(.*)$/);
  const ends = rest.split("..").map((end) => (end === "" ? NaN : Number(end)));
  if (ends.some(Number.isNaN) || ends.length > (sign ? 1 : 2)) return null;
  const [a, b] = ends;
  const equals = (x) => x === a || written(x) === written(a);
  const tests = {
    "<": (x) => x < a,
    "<=": (x) => x <= a,
    ">": (x) => x > a,
    ">=": (x) => x >= a,
    "!=": (x) => !equals(x),
  };
  const test = ends.length === 2 ? (x) => a <= x && x <= b : (tests[sign] ?? equals);
  return (value) => value !== null && test(value);
}

function chosenRows() {
  const filters = [...state.filters];
  const rows = everyRow.filter((row) => filters.every(([column, test]) => test(column.values[row])));
  if (!state.sort) return rows;
  const { values, numeric } = state.sort;
  const isBlank = (row) => values[row] === null || values[row] === "";
  const order = (i, j) => (numeric ? values[i] - values[j] : values[i].localeCompare(values[j]));
  return rows.sort((i, j) => isBlank(i) - isBlank(j) || order(i, j) * (state.descending ? -1 : 1));
}

function heading(column) {
  const button = element("button", { title: column.key }, column.label);
  const input = element("input", { size: 1, ariaLabel: `Filter ${column.label}` });
  const cell = element("th", { scope: "col", className: column.numeric ? "" : "text" }, button);
  cell.style.minWidth = `${Math.ceil(column.label.length / 2) + 4}ch`; // about two lines
  button.onclick = () => {
    state.descending = state.sort === column && !state.descending;
    state.sort = column;
    for (const other of cell.parentNode.children) other.ariaSort = null;
    cell.ariaSort = state.descending ? "descending" : "ascending";
    update();
  };
  input.oninput = () => {
    const text = input.value.trim();
    const test = text ? parseFilter(column, text) : null;
    input.ariaInvalid = String(Boolean(text) && !test);
    if (test) state.filters.set(column, test);
    else state.filters.delete(column);
    update();
  };
  return { cell, filter: element("td", {}, input) };
}
const headings = new Map(columns.map((column) => [column, heading(column)]));

function drawHead() {
  const shown = shownColumns().map((column) => headings.get(column));
  for (const [column, { filter }] of headings) {
    if (shownColumns().includes(column)) continue;
    state.filters.delete(column); // no filter acts out of sight
    filter.firstChild.value = "";
  }
  byId("table").tHead.replaceChildren(
    element("tr", {}, element("th", { scope: "col" }, "row"), ...shown.map((each) => each.cell)),
    element("tr", {}, element("td", {}), ...shown.map((each) => each.filter)),
  );
}

function drawBody() {
  const shown = shownColumns();
  const lines = state.rows.slice(0, state.most).map((row) => {
    const cells = shown.map(({ numeric, values }) =>
      element("td", { className: numeric ? "" : "text" }, written(values[row])),
    );
    const mark = () => markRow(row);
    const properties = { id: `row-${row}`, className: isUsable(row) ? "" : "unfit" };
    const name = element("th", { scope: "row" }, String(row + 1));
    return element("tr", { ...properties, onmouseenter: mark, onclick: mark }, name, ...cells);
  });
  byId("table").tBodies[0].replaceChildren(...lines);
  byId("more").hidden = state.rows.length <= state.most;
  byId("count").textContent = `${written(state.rows.length)} of ${written(everyRow.length)} rows`;
}

const axisColumns = () => ["x", "y", "colour"].map((id) => columns[byId(id).value]);
const distinct = (column) => [...new Set(column.values)];
const coordinate = (value) => (typeof value === "string" ? escaped(value) : value);

function traces() {
  const [x, y, by] = axisColumns();
  const trace = (rows, marker, name) => ({
    type: "scatter",
    mode: "markers",
    name,
    x: rows.map((row) => coordinate(x.values[row])),
    y: rows.map((row) => coordinate(y.values[row])),
    customdata: rows,
    text: rows.map((row) => `row ${row + 1}`),
    hoverinfo: "text",
    marker: {
      size: everyRow.length > 300 ? 6 : 9,
      opacity: 0.85,
      symbol: rows.map((row) => (isUsable(row) ? "circle" : "x")),
      ...marker,
    },
  });
  if (!by) return [trace(state.rows, { color: data.palette[0] })];
  const levels = by.numeric ? distinct(by).sort((a, b) => a - b) : distinct(by);
  if (by.numeric && levels.length > data.palette.length) {
    const color = state.rows.map((row) => by.values[row]);
    return [trace(state.rows, { color, colorscale: "Viridis", colorbar: { thickness: 10 } })];
  }
  return levels.map((level, place) => {
    const rows = state.rows.filter((row) => by.values[row] === level);
    const color = data.palette[place % data.palette.length];
    return trace(rows, { color }, escaped(written(level).slice(0, 40)) || "none");
  });
}

function drawScatter() {
  const [x, y, by] = axisColumns();
  const axis = (column, logarithmic) => ({
    title: { text: escaped(column.label), standoff: 8 },
    type: !column.numeric ? "category" : byId(logarithmic).checked ? "log" : "linear",
    automargin: true,
    gridcolor: "#e8ebf0",
    zeroline: false,
    minorloglabels: "complete",
  });
  const drawn = traces().reverse(); // the first is on top
  const legend = { orientation: "h", traceorder: "reversed", y: 1, yanchor: "bottom" };
  const layout = {
    xaxis: axis(x, "log-x"),
    yaxis: axis(y, "log-y"),
    showlegend: drawn.length > 1,
    legend: { ...legend, itemclick: false, itemdoubleclick: false, title: { text: escaped(by?.label ?? "") } },
    margin: { l: 50, r: 10, t: 30, b: 40 },
    font: { family: "system-ui, sans-serif", size: 13, color: "#1d2330" },
    hovermode: "closest",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls
  };
  return Plotly.react("scatter", drawn, layout, { responsive: true, displayModeBar: false });
}

// Shows one row in the card, and marks it in the table.
function showRow(row) {
  document.querySelector("#table .marked")?.classList.remove("marked");
  byId(`row-${row}`)?.classList.add("marked");
  if (row === undefined) return byId("card").replaceChildren();
  const shown = new Set([...shownColumns(), ...axisColumns().filter(Boolean)]);
  const pairs = [...shown].map((column) => [column.label, written(column.values[row])]);
  const lines = [["row", String(row + 1)], ...pairs.filter(([, text]) => text)];
  byId("card").replaceChildren(
    ...lines.flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, text)]),
  );
}

// Shows a row of the table, and names its point in the scatter.
function markRow(row) {
  showRow(row);
  const drawn = byId("scatter").data;
  const curveNumber = drawn.findIndex((trace) => trace.customdata.includes(row));
  const pointNumber = drawn[curveNumber].customdata.indexOf(row);
  if (drawn[curveNumber].x[pointNumber] === null || drawn[curveNumber].y[pointNumber] === null) {
    Plotly.Fx.unhover("scatter");
  } else {
    Plotly.Fx.hover("scatter", [{ curveNumber, pointNumber }]);
  }
}

function update() {
  Object.assign(state, { rows: chosenRows(), most: STEP });
  drawBody();
  showRow(state.rows[0]);
  return drawScatter();
}

function start() {
  for (const id of ["x", "y", "colour"]) {
    const options = columns.map((column, value) => element("option", { value }, column.label));
    const none = id === "colour" ? [element("option", { value: -1 }, "none")] : [];
    byId(id).append(...none, ...options);
    byId(id).value = id === "colour" ? data[id] : Math.max(data[id], 0);
  }
  for (const id of ["x", "y"]) {
    const values = columns[byId(id).value].values.filter((value) => typeof value === "number");
    const least = Math.min(...values);
    byId(`log-${id}`).checked = least > 0 && Math.max(...values) >= 200 * least;
  }
  for (const id of ["x", "y", "colour", "log-x", "log-y"]) byId(id).onchange = drawScatter;
  byId("all-columns").onchange = () => {
    drawHead();
    update();
  };
  byId("more").onclick = () => {
    state.most += STEP;
    drawBody();
  };
  drawHead();
  update().then((plot) => {
    for (const event of ["plotly_hover", "plotly_click"]) {
      plot.on(event, ({ points }) => showRow(points[0].customdata));
    }
  });
}

start();
