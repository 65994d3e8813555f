// Draws the lanes that timeline.py packs. Names reach the page only as canvas text or textContent.
"use strict";

const GUTTER = 200;
const AXIS = 24;
const LANE = 20;
const NARROWEST_VIEW = 200;
const PALETTE = [
  "#7fb2e5", "#f2b36b", "#86cd96", "#eb9494", "#b9a3e3", "#74cfcf",
  "#e3cf6e", "#e6a3cd", "#b5c979", "#c9ab93", "#9fabf0", "#a9b6c2",
];

const element = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// A time in the largest unit that suits it, with enough decimals to show `resolution`.
function duration(ns, resolution = ns / 100) {
  if (!ns) return "0";
  const power = clamp(Math.floor(Math.log10(Math.max(ns, resolution, 1) * 1.0005) / 3), 0, 3);
  const unit = 1000 ** power;
  const decimals = clamp(Math.ceil(Math.log10(unit / Math.max(resolution, 1)) - 1e-3), 0, 9);
  return `${(ns / unit).toFixed(decimals)} ${["ns", "\u00b5s", "ms", "s"][power]}`;
}

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const data = await new Response(stream).json();
  for (const lane of data.lanes) {
    let time = 0;
    let reach = 0;
    lane.start = Float64Array.from(lane.step, (step) => (time += step));
    lane.reach = lane.start.map((start, i) => (reach = Math.max(reach, start + lane.length[i])));
  }
  return data;
}

// The index of the first mark that is not over before `time`.
function firstReaching(lane, time) {
  let [low, high] = [0, lane.reach.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (lane.reach[middle] < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

class Timeline {
  constructor(canvas, data) {
    this.canvas = canvas;
    this.data = data;
    this.span = Math.max(data.span, NARROWEST_VIEW);
    canvas.style.height = `${AXIS + data.lanes.length * LANE + 1}px`;
    this.highlight("");
    this.show(0, this.span);
  }

  get width() {
    return Math.max(this.canvas.clientWidth - GUTTER, 1);
  }

  timeAt(x) {
    return this.from + ((x - GUTTER) * this.length) / this.width;
  }

  show(from, length) {
    this.length = clamp(length, NARROWEST_VIEW, this.span);
    this.from = clamp(from, 0, this.span - this.length);
    const ends = [this.from, this.from + this.length].map((t) => duration(t, this.length / 100));
    element("view").textContent = `${ends.join(" to ")} (${duration(this.length)})`;
    this.redraw();
  }

  zoom(factor, about = this.from + this.length / 2) {
    const length = clamp(this.length / factor, NARROWEST_VIEW, this.span);
    this.show(about - ((about - this.from) * length) / this.length, length);
  }

  pan(pixels) {
    this.show(this.from + (pixels * this.length) / this.width, this.length);
  }

  highlight(text) {
    const wanted = text.toLowerCase();
    this.matches = this.data.names.map(([, full]) => full.toLowerCase().includes(wanted));
    this.redraw();
  }

  redraw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.draw();
    });
  }

  draw() {
    const { canvas } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const [ink, faint, rule] = ["--ink", "--faint", "--rule"].map((v) => style.getPropertyValue(v));
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    this.drawAxis(pen, faint, rule);
    this.data.lanes.forEach((lane, row, lanes) => {
      const top = AXIS + row * LANE;
      if (lane.label !== lanes[row - 1]?.label) {
        pen.fillStyle = rule;
        pen.fillRect(0, top, canvas.clientWidth, 1);
        pen.fillStyle = ink;
        pen.fillText(lane.label, 2, top + LANE / 2 + 1, GUTTER - 8);
      }
      pen.save();
      pen.translate(GUTTER, top + 2);
      this.drawLane(pen, lane);
      pen.restore();
    });
  }

  drawAxis(pen, faint, rule) {
    const rough = (this.length * 110) / this.width;
    const decade = 10 ** Math.floor(Math.log10(rough));
    const step = decade * [1, 2, 5, 10].find((multiple) => multiple * decade >= rough);
    for (let n = Math.ceil(this.from / step); n * step <= this.from + this.length; n++) {
      const x = Math.round(GUTTER + ((n * step - this.from) * this.width) / this.length);
      const text = duration(n * step, step);
      pen.fillStyle = rule;
      pen.fillRect(x, 4, 1, this.canvas.clientHeight);
      pen.fillStyle = faint;
      if (x + 4 + pen.measureText(text).width < this.canvas.clientWidth) {
        pen.fillText(text, x + 4, AXIS / 2);
      }
    }
  }

  // Marks narrower than a pixel share it: the more of it they cover, the stronger its colour.
  drawLane(pen, lane) {
    const { width, from, length, matches } = this;
    const scale = width / length;
    const covered = new Float32Array(width + 1);
    const strongest = new Float32Array(width + 1);
    const names = new Int32Array(width + 1).fill(-1);
    for (let i = firstReaching(lane, from); lane.start[i] <= from + length; i++) {
      const left = Math.max((lane.start[i] - from) * scale, 0);
      const right = Math.min((lane.start[i] + lane.length[i] - from) * scale, width);
      const busy = 1 - lane.idle[i] / Math.max(lane.length[i], 1);
      const name = lane.name[i];
      if (right - left >= 1) {
        this.fill(pen, name, busy, left, right - left > 4 ? right - left - 0.5 : right - left);
        if (right - left > 30) this.label(pen, lane, i, left, right);
      } else if (right >= 0) {
        const x = Math.floor(left);
        const strength = right - left + (matches[name] ? 1 : 0);
        covered[x] += (right - left) * busy;
        if (strength >= strongest[x]) [strongest[x], names[x]] = [strength, name];
      }
    }
    names.forEach((name, x) => name >= 0 && this.fill(pen, name, covered[x], x, 1));
  }

  fill(pen, name, busy, left, width) {
    pen.globalAlpha = this.matches[name] ? 0.45 + 0.55 * Math.min(busy, 1) : 0.1;
    pen.fillStyle = PALETTE[name % PALETTE.length];
    pen.fillRect(left, 0, width, LANE - 3);
  }

  label(pen, lane, i, left, right) {
    pen.save();
    pen.beginPath();
    pen.rect(left, 0, right - left - 3, LANE);
    pen.clip();
    pen.globalAlpha = this.matches[lane.name[i]] ? 1 : 0.2;
    pen.fillStyle = "#14181d";
    const text = lane.count[i] > 1 ? `${lane.count[i]} merged` : this.data.names[lane.name[i]][0];
    pen.fillText(text, left + 3, LANE / 2 - 1);
    pen.restore();
  }

  // The text for the mark nearest to a point, or "" if none is within three pixels.
  describe(x, y) {
    const lane = this.data.lanes[Math.floor((y - AXIS) / LANE)];
    if (!lane || x < GUTTER) return "";
    const time = this.timeAt(x);
    const slack = (3 * this.length) / this.width;
    let [best, nearest] = [-1, slack];
    for (let i = firstReaching(lane, time - slack); lane.start[i] <= time + slack; i++) {
      const distance = Math.max(lane.start[i] - time, time - lane.start[i] - lane.length[i], 0);
      if (distance <= nearest) [best, nearest] = [i, distance];
    }
    if (best < 0) return "";
    const name = this.data.names[lane.name[best]][1];
    const when = `${duration(lane.length[best])} from ${duration(lane.start[best], slack)}`;
    if (lane.count[best] === 1) return `${when}\n${name}`;
    const total = duration(lane.length[best] - lane.idle[best]);
    return `${when}\n${lane.count[best]} merged, ${total} in all. The longest:\n${name}`;
  }
}

function showTooltip(text, event) {
  const tooltip = element("tooltip");
  tooltip.hidden = !text;
  tooltip.textContent = text;
  const below = event.clientY + 16;
  const fits = below + tooltip.offsetHeight < innerHeight;
  tooltip.style.left = `${clamp(event.clientX + 12, 0, innerWidth - tooltip.offsetWidth - 20)}px`;
  tooltip.style.top = `${fits ? below : event.clientY - tooltip.offsetHeight - 8}px`;
}

function connect(timeline) {
  const { canvas } = timeline;
  const showAll = () => timeline.show(0, timeline.span);
  const keys = {
    "+": () => timeline.zoom(2),
    "=": () => timeline.zoom(2),
    "-": () => timeline.zoom(0.5),
    0: showAll,
    ArrowLeft: () => timeline.pan(-timeline.width / 5),
    ArrowRight: () => timeline.pan(timeline.width / 5),
  };
  element("zoom-in").onclick = keys["+"];
  element("zoom-out").onclick = keys["-"];
  element("zoom-reset").onclick = canvas.ondblclick = showAll;
  element("search").oninput = (event) => timeline.highlight(event.target.value);
  canvas.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !keys[event.key]) return;
    event.preventDefault();
    keys[event.key]();
  };
  canvas.onwheel = (event) => {
    if (event.offsetX < GUTTER) return;
    event.preventDefault();
    timeline.pan(event.deltaX);
    timeline.zoom(2 ** (-event.deltaY / 200), timeline.timeAt(event.offsetX));
  };
  let lastX = 0;
  canvas.onpointerdown = (event) => {
    lastX = event.clientX;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (event.buttons) timeline.pan(lastX - event.clientX);
    lastX = event.clientX;
    showTooltip(event.buttons ? "" : timeline.describe(event.offsetX, event.offsetY), event);
  };
  canvas.onpointerleave = (event) => showTooltip("", event);
  new ResizeObserver(() => timeline.redraw()).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => timeline.redraw();
}

function note({ lanes, hiddenLanes }) {
  const sentences = ["Scroll to zoom, drag to move, double-click to show all."];
  if (lanes.some((lane) => lane.count.some((count) => count > 1))) {
    sentences.push("Short neighbours are merged to keep this file small.");
  }
  if (hiddenLanes) sentences.push(`${hiddenLanes} lanes are left out.`);
  if (sentences.length > 1) sentences.push("An export to .pftrace has every record.");
  return sentences.join(" ");
}

unpack(element("timeline-data").textContent).then(
  (data) => {
    connect(new Timeline(element("lanes"), data));
    element("timeline-note").textContent = note(data);
  },
  (error) => {
    element("timeline-note").textContent = `This browser cannot show the timeline: ${error}`;
  },
);
