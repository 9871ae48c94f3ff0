// Draws the report's figures, and runs its timelines. Names arrive already escaped for plotly.js.

const RED = "#c4232c";
const PALETTE = [
  "#4c78a8", "#54a89b", "#9a7fc0", "#86b6d9", "#7fa650", "#a08b70",
  "#2c3e57", "#b9d08a", "#cdb8e3", "#1f6f63", "#9aa3ab", "#5b3f8c",
];
// These styles of bar have one name and colour for all operations.
const MARKED = {
  late: ["others wait for this rank", RED],
  unfinished: ["unfinished or failed", "#e8a020"],
  queued: ["enqueued behind it", "#6b4a0c"],
};
const MAX_BARS = 4000; // a view with more operations shows their density instead
const TIME_BINS = 500;
// Where in a rank's row each style of bar lies: its offset from the middle, and its height.
const LANES = {
  call: [-0.25, 0.5], late: [-0.25, 0.5], unfinished: [-0.25, 0.5],
  span: [-0.44, 0.15], background: [0.29, 0.15], queued: [-0.25, 0.5],
};
const CONFIG = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false };
const LAYOUT = {
  font: { family: "system-ui, sans-serif", size: 12, color: "#424a53" },
  margin: { l: 80, r: 10, t: 8, b: 45 },
  hoverlabel: { align: "left", bgcolor: "#fff", bordercolor: "#7d93ab", font: { color: "#1f2328" } },
};

function unzip(base64) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

// The reverse of `_pack` in operations.py.
async function unpack(base64, length) {
  const bytes = new Uint8Array(await unzip(base64).arrayBuffer());
  const values = new (bytes.length > 4 * length ? Float64Array : Uint32Array)(length);
  for (let at = 0, scale = 1; at < bytes.length; at += length, scale *= 256) {
    for (let i = 0; i < length; i++) values[i] += bytes[at + i] * scale;
  }
  return values;
}

function unitOf(seconds) {
  return seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e-3, "ms"] : [1e-6, "us"];
}

function formatTime(seconds) {
  const [unit, name] = unitOf(seconds);
  return `${Number((seconds / unit).toPrecision(3))} ${name}`;
}

// Turns "0-7, 12" into a test of a rank. Returns null if the text is not such a list.
function parseRanks(text) {
  const parts = text.replace(/\s*-\s*/g, "-").split(/[\s,]+/).filter(Boolean);
  if (!parts.length || text.trim() === "all") return () => true;
  if (!parts.every((part) => /^\d+(-\d+)?$/.test(part))) return null;
  const spans = parts.map((part) => part.split("-").map(Number));
  return (rank) => spans.some(([first, last = first]) => first <= rank && rank <= last);
}

class Timeline {
  static async load(section, data) {
    const length = data.counts.reduce((a, b) => a + b), columns = {};
    for (const [name, packed] of Object.entries(data.columns)) {
      columns[name] = await unpack(packed, length);
    }
    const timeline = new Timeline(section, data, columns);
    await timeline.reset();
    timeline.listen();
    return timeline;
  }

  constructor(section, data, columns) {
    Object.assign(this, { section, data, columns });
    this.plot = section.querySelector(".plot");
    this.status = section.querySelector("[role=status]");
    this.rankInput = this.control("ranks");
    this.groupInput = this.control("group");
    this.blamed = new Set(data.blamed);

    // A blamed rank has a row even if it left no records.
    const rows = new Map(data.blamed.map((rank) => [rank, { rank, first: 0, stop: 0 }]));
    this.starts = new Float64Array(columns.gap.length);
    let i = 0;
    data.ranks.forEach((rank, index) => {
      const row = { rank, first: i, stop: i + data.counts[index] };
      for (let ticks = 0; i < row.stop; i++) this.starts[i] = (ticks += columns.gap[i]) * data.tick;
      rows.set(rank, row);
    });
    this.rows = [...rows.values()].sort((a, b) => a.rank - b.rank);
    this.colours = new Map();
    this.listGroups();
  }

  control(name) {
    return this.section.querySelector(`[name=${name}]`);
  }

  // An option's value lists group numbers. Groups that share a name can be chosen together.
  listGroups() {
    const numbered = this.data.groups.map((group, index) => ({ ...group, number: index + 1 }));
    const byName = new Map(numbered.map((group) => [group.name, []]));
    for (const group of numbered) byName.get(group.name).push(group);
    const order = new Intl.Collator("en", { numeric: true }).compare;
    for (const name of [...byName.keys()].sort(order)) {
      const groups = byName.get(name), numbers = groups.map((group) => group.number);
      if (groups.length > 1) this.groupInput.add(new Option(`${name}: all ${groups.length}`, numbers));
      for (const { members, number } of groups) {
        this.groupInput.add(new Option(members ? `${name}: ${members}` : name, number));
      }
    }
  }

  listen() {
    const move = (before, after) => () => {
      const [from, to] = this.range;
      this.zoom(from + before * (to - from), to + after * (to - from));
    };
    this.control("out").onclick = move(-1, 1);
    this.control("earlier").onclick = move(-0.5, -0.5);
    this.control("later").onclick = move(0.5, 0.5);
    this.control("all").onclick = () => this.show("", "", [0, this.data.end]);
    this.control("first").onclick = () => this.reset();
    this.rankInput.oninput = () => this.draw();
    this.groupInput.onchange = () => this.show("", this.groupInput.value);
    this.plot.on("plotly_doubleclick", move(-1, 1));
    this.plot.on("plotly_relayout", (change) => {
      const [from, to, bottom, top] = ["x", "y"].flatMap((axis) =>
        [0, 1].map((end) => change[`${axis}axis.range[${end}]`]));
      if (top !== undefined) {
        const rankAt = (y) => this.shown[Math.max(0, Math.min(Math.round(y), this.shown.length - 1))];
        this.rankInput.value = `${rankAt(top).rank}-${rankAt(bottom).rank}`;
      }
      if (from !== undefined) this.zoom(from * this.unit, to * this.unit);
      else if (top !== undefined) this.draw();
    });
  }

  reset() {
    return this.show(this.data.firstRanks.join(", "), "", this.data.firstRange);
  }

  show(ranks, group, range = this.range) {
    this.rankInput.value = ranks;
    this.groupInput.value = group;
    return this.zoom(...range);
  }

  zoom(from, to) {
    const width = Math.min(Math.max(to - from, 10 * this.data.tick), this.data.end);
    from = Math.max(0, Math.min(from, this.data.end - width));
    this.range = [from, from + width];
    return this.draw();
  }

  // Returns the rows that pass the filters, each with the indices of its operations in view.
  select(hasRank) {
    const { group, duration } = this.columns, [from, to] = this.range, selected = [];
    const value = this.groupInput.value, groups = value && new Set(value.split(",").map(Number));
    for (const { rank, first, stop } of this.rows.filter((row) => hasRank(row.rank))) {
      const indices = [];
      let isMember = !groups;
      for (let i = first; i < stop; i++) {
        if (groups && !groups.has(group[i])) continue;
        isMember = true;
        if (this.starts[i] > to) break;
        if (this.starts[i] + duration[i] * this.data.tick >= from) indices.push(i);
      }
      if (isMember) selected.push({ rank, indices, hasRecords: stop > first });
    }
    return selected;
  }

  draw() {
    const hasRank = parseRanks(this.rankInput.value);
    this.rankInput.setCustomValidity(hasRank ? "" : "Not a list of ranks");
    if (!hasRank) return void (this.status.textContent = "Write ranks like this: 0-7, 12");
    const rows = (this.shown = this.select(hasRank));
    const late = this.data.styles.indexOf("late"); // such a bar is no operation
    let total = 0;
    for (const { indices } of rows) for (const i of indices) total += this.columns.style[i] !== late;
    const isDense = total > MAX_BARS, [from, to] = this.range, number = (n) => n.toLocaleString("en");
    this.status.textContent =
      `${number(rows.length)} of ${number(this.rows.length)} ranks, ${number(total)} operations, ` +
      `${formatTime(to - from)} of ${formatTime(this.data.end)}.` +
      (isDense ? " Darker means more time in calls. Zoom in to see each call." : "");
    const [unit, unitName] = unitOf(to);
    this.unit = unit;
    const traces = isDense ? this.density(rows) : this.bars(rows);
    return Plotly.react(this.plot, traces, this.layout(rows, unitName, traces), CONFIG);
  }

  bars(rows) {
    const { name, style, duration } = this.columns, traces = new Map();
    const thinnest = (this.range[1] - this.range[0]) / 1000;
    rows.forEach(({ rank, indices }, y) => {
      for (const i of indices) {
        const key = style[i] + " " + name[i];
        if (!traces.has(key)) traces.set(key, this.newTrace(this.data.styles[style[i]], name[i]));
        // A bar is cut to the view, so that its label appears there.
        const start = Math.max(this.starts[i], this.range[0]), trace = traces.get(key);
        const end = Math.min(this.starts[i] + duration[i] * this.data.tick, this.range[1]);
        trace.y.push(y);
        trace.base.push(start / this.unit);
        trace.x.push(Math.max(end - start, thinnest) / this.unit);
        trace.hovertext.push(this.describe(rank, i));
      }
    });
    const listed = new Set(), ordered = [...traces.values()].sort((a, b) => a.order - b.order);
    for (const trace of ordered) {
      trace.showlegend = !listed.has(trace.name);
      listed.add(trace.name);
    }
    return ordered;
  }

  newTrace(style, nameIndex) {
    const own = this.data.names[nameIndex], order = this.data.styles.indexOf(style);
    if (!MARKED[style] && !this.colours.has(own)) {
      this.colours.set(own, PALETTE[this.colours.size % PALETTE.length]);
    }
    const [name, color] = MARKED[style] ?? [own, this.colours.get(own)];
    const [offset, width] = LANES[style];
    return {
      type: "bar", orientation: "h", x: [], y: [], base: [], hovertext: [], hoverinfo: "text",
      name, legendgroup: name, offset, width, order, marker: { color, line: { width: 0 } },
    };
  }

  describe(rank, i) {
    const { data, columns } = this, time = formatTime(columns.duration[i] * data.tick);
    const group = data.groups[columns.group[i] - 1], style = data.styles[columns.style[i]];
    const field = (label, name) => (columns[name][i] ? `${label} ${columns[name][i] - 1}` : "");
    const status = data.statuses[columns.status[i]];
    return [
      `<b>rank ${rank}: ${data.names[columns.name[i]]}</b> ${field("number", "sequence")}`,
      style === "late" ? `arrived ${time} after the others`
        : style === "queued" ? "enqueued behind an unfinished operation"
        : status === "open" ? `unfinished after ${time}`
        : status === "succeeded" ? time : `${status} after ${time}`,
      group && `group ${group.escaped}`, field("peer: rank", "peer"), field("step", "step"),
    ].filter(Boolean).join("<br>");
  }

  // The share of each bin of time that each rank spent in calls.
  density(rows) {
    const { style, duration } = this.columns, [from, to] = this.range, bin = (to - from) / TIME_BINS;
    const isCall = this.data.styles.map((each) => each === "call" || each === "unfinished");
    const z = rows.map(({ indices }) => {
      const shares = new Float32Array(TIME_BINS);
      for (const i of indices) {
        if (!isCall[style[i]]) continue;
        const start = Math.max(0, (this.starts[i] - from) / bin);
        const end = Math.min(TIME_BINS, (this.starts[i] + duration[i] * this.data.tick - from) / bin);
        for (let at = Math.floor(start); at < end; at++) {
          shares[at] = Math.min(1, shares[at] + Math.min(end, at + 1) - Math.max(start, at));
        }
      }
      return shares;
    });
    return [{
      type: "heatmap", z, x0: (from + bin / 2) / this.unit, dx: bin / this.unit, zmin: 0,
      colorscale: [[0, "#fff"], [1, "#2f5480"]], hovertemplate: "%{z:.0%} in calls<extra></extra>",
      colorbar: { thickness: 10, outlinewidth: 0, tickformat: ".0%", len: 160, lenmode: "pixels" },
    }];
  }

  layout(rows, unitName, traces) {
    const legend = 24 * Math.min(3, Math.ceil(traces.filter((each) => each.showlegend).length / 5));
    const pixels = Math.max(1, Math.min(26, 640 / rows.length)); // for each row
    const every = Math.ceil(14 / pixels), tickvals = [];
    const blamed = rows.flatMap((row, y) => (this.blamed.has(row.rank) ? [y] : []));
    for (const y of [...blamed, ...rows.map((_, y) => y).filter((y) => y % every === 0)]) {
      if (tickvals.every((other) => Math.abs(y - other) >= every)) tickvals.push(y);
    }
    const ticktext = tickvals.map((y) => {
      const { rank, hasRecords } = rows[y], text = hasRecords ? `${rank}` : `${rank} (no calls)`;
      return this.blamed.has(rank) ? `<b><span style="color:${RED}">${text}</span></b>` : text;
    });
    const shapes = blamed.length === rows.length ? [] : blamed.slice(0, 200).map((y) => ({
      type: "rect", xref: "paper", x0: 0, x1: 1, y0: y - 0.5, y1: y + 0.5,
      layer: "below", fillcolor: "#fff0ee", line: { width: 0 },
    }));
    return {
      ...LAYOUT, shapes, barmode: "overlay", hovermode: "closest", showlegend: true,
      height: 70 + legend + Math.max(40, pixels * rows.length),
      margin: { ...LAYOUT.margin, l: 100, t: 15 + legend },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", maxheight: 80, tracegroupgap: 0 },
      xaxis: {
        range: this.range.map((each) => each / this.unit), zeroline: false, showgrid: true,
        ticksuffix: ` ${unitName}`, exponentformat: "none", separatethousands: true,
        title: { text: "since the first record" },
      },
      yaxis: {
        range: [rows.length - 0.5, -0.5], tickvals, ticktext, title: { text: "rank" }, ticklabelstandoff: 4,
        fixedrange: every === 1, showgrid: false, zeroline: false,
      },
    };
  }
}

const library = document.createElement("script");
library.textContent = await unzip(document.getElementById("plotly").textContent).text();
document.head.append(library);

const timelines = [];
for (const script of document.querySelectorAll("script[type='application/json']")) {
  const data = JSON.parse(script.textContent), plot = script.previousElementSibling;
  if (script.className === "timeline") {
    timelines.push(await Timeline.load(script.parentElement, data));
    continue;
  }
  await Plotly.newPlot(plot, data.data, { ...LAYOUT, ...data.layout }, {
    ...CONFIG, responsive: !data.layout.width,
  });
  plot.on("plotly_clickannotation", ({ annotation }) => {
    for (const timeline of timelines) timeline.show(annotation.name, "");
    timelines[0]?.section.scrollIntoView();
  });
}
document.body.classList.add("drawn");
