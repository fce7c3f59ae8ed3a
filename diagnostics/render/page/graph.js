// Draws each report's graph. Only the contents of open boxes are laid out, so the size of the
// model does not matter. The user's names reach the page through textContent and the canvas alone.
"use strict";

const MAX_SHOWN = 120;
const MAX_ROUTED = 4;
const FIRST_VIEW = 30;
const TOO_FEW = 6;
const READABLE_ZOOM = 0.7;
const FONT = { size: 12, family: "sans-serif" };
const PARTITIONS = ["#b7d5f5", "#b9e4c9", "#d9c7f0", "#aee3e6", "#f3c9e2", "#d5dfa8"];
const CPU = "#ffcf8a";
const LIFTED = "▲";
const UNPLACED = "#ffffff";
const SEVERITIES = { alarm: "crash or wrong result", warning: "other finding", settled: "dealt with" };

const pageColour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const fillOf = (place) => (place === "cpu" ? CPU : PARTITIONS[place % PARTITIONS.length]);
const isBox = (item) => typeof item === "object";
const idOf = (item) => (isBox(item) ? `box${item.start}-${item.stop}` : `node${item}`);
const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `${FONT.size}px ${FONT.family}`;

function element(tag, text = "") {
  return Object.assign(document.createElement(tag), { textContent: text });
}

const STYLE = [
  { selector: "node", style: {
    shape: "round-rectangle", width: "data(width)", height: "data(height)", label: "data(label)",
    color: pageColour("ink"), "font-size": FONT.size, "font-family": FONT.family,
    "text-wrap": "wrap", "text-valign": "center", "line-height": 1.25,
    "background-color": "data(fill)", "border-width": 1, "border-color": "#8a93a3",
  } },
  { selector: "node.closed", style: { shape: "rectangle", "border-style": "double", "border-width": 4 } },
  { selector: "node[stops]", style: {
    "background-fill": "linear-gradient", "background-gradient-direction": "to-right",
    "background-gradient-stop-colors": "data(colours)", "background-gradient-stop-positions": "data(stops)",
  } },
  { selector: "node[mark]", style: { "border-color": "data(mark)", "border-width": 4 } },
  { selector: ":parent", style: {
    shape: "rectangle", padding: 14, "background-color": "#56627a", "background-opacity": 0.06,
    "border-color": "#b8c0cc", "text-valign": "top", "font-weight": "bold",
    "text-background-color": pageColour("paper"), "text-background-opacity": 1,
  } },
  { selector: "node:selected", style: { "underlay-color": pageColour("program"), "underlay-opacity": 0.3, "underlay-padding": 7 } },
  { selector: "edge", style: {
    width: 1.2, "line-color": "#8a93a3", "target-arrow-color": "#8a93a3", "target-arrow-shape": "triangle",
    "arrow-scale": 0.8, "curve-style": "straight", events: "no",
  } },
  { selector: "edge.arc", style: {
    "curve-style": "unbundled-bezier", "control-point-distances": [160, 160],
    "control-point-weights": [0.02, 0.98], opacity: 0.35,
  } },
  { selector: "edge[weights]", style: {
    "curve-style": "round-segments", "edge-distances": "node-position",
    "segment-weights": "data(weights)", "segment-distances": "data(distances)",
  } },
];

// Cytoscape takes a bend as a share of the way from source to target, and a distance from that line.
function bends(from, to, points) {
  const [dx, dy] = [to.x - from.x, to.y - from.y];
  const length = Math.hypot(dx, dy);
  return {
    weights: points.map((p) => ((p.x - from.x) * dx + (p.y - from.y) * dy) / length ** 2),
    distances: points.map((p) => ((p.y - from.y) * dx - (p.x - from.x) * dy) / length),
  };
}

class Viewer {
  constructor(section) {
    const { nodes, outline } = JSON.parse(section.querySelector("script").textContent);
    Object.assign(this, { section, nodes, outline, open: new Set() });
    this.cards = [...section.querySelectorAll(".findings .finding")];
    this.cy = cytoscape({
      container: section.querySelector(".graph"), style: STYLE, minZoom: 0.03, maxZoom: 2.5,
      autoungrabify: true, boxSelectionEnabled: false,
    });
    this.listen();
    this.drawLegend();
    this.openWhileFew();
    this.draw();
    this.frame();
  }

  listen() {
    const on = (selector, type, action) => {
      for (const found of this.section.querySelectorAll(selector)) found.addEventListener(type, action);
    };
    this.cy.on("tap", "node", ({ target }) => {
      const item = target.scratch("item");
      if (isBox(item)) this.toggle(item);
      else this.describe(item);
    });
    on("[name=fit]", "click", () => this.cy.fit(20));
    on("[name=overview]", "click", () => { this.open.clear(); this.draw(); this.frame(); });
    on("[type=search]", "keydown", ({ key, target }) => key === "Enter" && this.findNext(target.value));
    on(".along", "click", ({ target }) => target.dataset.node && this.reveal(Number(target.dataset.node)));
    this.cards.forEach((card, number) => {
      const isAtFault = (node) => node.findings.includes(number);
      const button = card.querySelector("button");
      button.hidden = !this.nodes.some(isAtFault);
      button.addEventListener("click", () => this.reveal(this.next(isAtFault)));
    });
  }

  drawLegend() {
    const add = (text, style) => {
      const [entry, swatch] = [element("span", text), element("i")];
      Object.assign(swatch.style, style);
      entry.prepend(swatch);
      this.section.querySelector(".toolbar .legend").append(entry);
    };
    const places = new Set(this.nodes.map((node) => node.place));
    const partitions = [...places].filter(Number.isInteger).sort((a, b) => a - b);
    for (const place of partitions.slice(0, PARTITIONS.length)) add(`partition ${place}`, { background: fillOf(place) });
    if (partitions.length > PARTITIONS.length) add("further partitions repeat the colours", { display: "none" });
    if (places.has("cpu")) add("CPU", { background: CPU });
    if (this.nodes.some((node) => node.lifted)) add(`${LIFTED} more bits`, { display: "none" });
    for (const severity of new Set(this.cards.map((card) => card.dataset.severity))) {
      add(SEVERITIES[severity], { border: `3px solid ${pageColour(severity)}` });
    }
  }

  // What is drawn, as [item, the box around it].
  shown(box = this.outline) {
    return box.children.flatMap((item) => [[item, box], ...(this.open.has(item) ? this.shown(item) : [])]);
  }

  openWhileFew() {
    const queue = this.outline.children.filter(isBox);
    let count = this.outline.children.length;
    for (const box of queue) {
      const isTooMany = count > TOO_FEW && count + box.children.length - 1 > FIRST_VIEW;
      if (box.repeats > 1 || isTooMany) continue;
      count += box.children.length - 1;
      this.open.add(box);
      queue.push(...box.children.filter(isBox));
    }
  }

  boxesAround(index, box = this.outline) {
    const inner = box.children.find((item) => isBox(item) && item.start <= index && index < item.stop);
    return inner ? [inner, ...this.boxesAround(index, inner)] : [];
  }

  // Opens these boxes, and closes the others if the drawing would grow too large.
  openAll(boxes) {
    boxes.forEach((box) => this.open.add(box));
    if (this.shown().length > MAX_SHOWN) this.open = new Set(boxes);
  }

  toggle(box) {
    const top = () => {
      const { x1, x2, y1 } = this.cy.$id(idOf(box)).renderedBoundingBox();
      return { x: (x1 + x2) / 2, y: y1 };
    };
    const before = top();
    if (!this.open.delete(box)) {
      const around = this.boxesAround(box.start);
      this.openAll(around.slice(0, around.indexOf(box) + 1));
    }
    this.draw();
    const after = top();
    this.cy.panBy({ x: before.x - after.x, y: Math.max(before.y, 10) - after.y });
  }

  // The next node that passes `test`, going round from the one that was last described.
  next(test) {
    const later = this.nodes.findIndex((node, index) => index > (this.described ?? -1) && test(node));
    return later >= 0 ? later : this.nodes.findIndex(test);
  }

  findNext(query) {
    const wanted = query.trim().toLowerCase();
    const index = this.next((node) => `${node.name} ${node.module}`.toLowerCase().includes(wanted));
    if (index >= 0) this.reveal(index);
    else this.section.querySelector(".details").replaceChildren(element("p", `No node or module matches “${query}”.`));
  }

  reveal(index) {
    this.openAll(this.boxesAround(index));
    this.draw();
    this.cy.zoom(1).center(this.cy.$id(idOf(index)).select());
    this.describe(index);
    this.section.querySelector(".viewer").scrollIntoView({ block: "nearest" });
  }

  describe(index) {
    this.described = index;
    const { name, facts, findings } = this.nodes[index];
    const list = element("dl");
    for (const [heading, text] of facts) {
      list.append(element("dt", heading), element("dd", text));
      list.lastChild.dataset.fact = heading;
    }
    const cards = findings.map((number) => this.cards[number].cloneNode(true));
    this.section.querySelector(".details").replaceChildren(element("h4", name), list, ...cards);
  }

  // A closed box shows the places and the worst finding of all that it holds.
  appearance(item) {
    const members = isBox(item) ? this.nodes.slice(item.start, item.stop) : [this.nodes[item]];
    const size = item.repeats > 1 ? `${item.repeats} × ${members.length / item.repeats}` : members.length;
    const lifted = members.filter((node) => node.lifted).length;
    const lines = (isBox(item) ? [item.label, `${size} nodes`] : [members[0].name, members[0].module])
      .concat(lifted ? `${LIFTED} ${isBox(item) ? `${lifted} with ` : ""}more bits` : "")
      .filter(Boolean).map((line) => (line.length > 48 ? `…${line.slice(-47)}` : line));
    const fills = [...new Set(members.filter((node) => node.place !== null).map((node) => fillOf(node.place)))];
    const severities = members.flatMap((node) => node.findings.map((number) => this.cards[number].dataset.severity));
    const worst = Object.keys(SEVERITIES).find((severity) => severities.includes(severity));
    return {
      label: lines.join("\n"),
      width: Math.max(...lines.map((line) => ruler.measureText(line).width)) + 24,
      height: 12 + 15 * lines.length,
      fill: fills[0] ?? UNPLACED,
      ...(worst && { mark: pageColour(worst) }),
      ...(fills.length > 1 && {
        colours: fills.flatMap((fill) => [fill, fill]).join(" "),
        stops: fills.flatMap((_, i) => [i, i + 1].map((edge) => (100 * edge) / fills.length)).join(" "),
      }),
    };
  }

  draw() {
    const layout = new dagre.graphlib.Graph({ compound: true }).setGraph({ ranksep: 30, nodesep: 30 });
    const drawnAs = [];
    const elements = this.shown().map(([item, box]) => {
      const id = idOf(item);
      const parent = box === this.outline ? undefined : idOf(box);
      const isOpen = this.open.has(item);
      const look = isOpen ? { label: item.label, width: 1, height: 1, fill: UNPLACED } : this.appearance(item);
      layout.setNode(id, { width: look.width, height: look.height });
      if (parent) layout.setParent(id, parent);
      if (!isOpen) drawnAs.push(...Array(isBox(item) ? item.stop - item.start : 1).fill(id));
      const classes = isBox(item) && !isOpen ? "closed" : "";
      return { data: { id, parent, ...look }, scratch: { item }, selectable: !isBox(item), classes };
    });
    // A tensor that every layer reads, such as a mask, would take most of the layout's time and
    // width. Past the first few, its edges are faint arcs that the layout does not see.
    const arcs = new Map();
    this.nodes.forEach(({ inputs }, index) => {
      const target = drawnAs[index];
      for (const source of inputs.toSorted((a, b) => b - a).map((input) => drawnAs[input])) {
        if (source === target || layout.hasEdge(source, target)) continue;
        if (layout.outEdges(source).length < MAX_ROUTED || !layout.inEdges(target).length) layout.setEdge(source, target, {});
        else arcs.set(`${source} ${target}`, { data: { source, target }, classes: "arc" });
      }
    });
    dagre.layout(layout);
    for (const node of elements) {
      const { x, y } = layout.node(node.data.id);
      if (!this.open.has(node.scratch.item)) node.position = { x, y };
    }
    const edges = layout.edges().map(({ v, w }) => {
      const route = bends(layout.node(v), layout.node(w), layout.edge(v, w).points.slice(1, -1));
      const isBent = route.distances.some((distance) => Math.abs(distance) > 1);
      return { data: { source: v, target: w, ...(isBent && route) } };
    });
    this.cy.elements().remove();
    this.cy.add([...elements, ...edges, ...arcs.values()]);
  }

  // All of the graph where that can be read, else its top.
  frame() {
    const { cy } = this;
    cy.fit(20);
    const fitted = cy.zoom();
    cy.zoom(Math.min(Math.max(fitted, READABLE_ZOOM), 1.1)).center();
    if (fitted < READABLE_ZOOM) cy.panBy({ x: 0, y: 20 - cy.elements().renderedBoundingBox().y1 });
  }
}

for (const graph of document.querySelectorAll(".graph")) new Viewer(graph.closest(".report"));
