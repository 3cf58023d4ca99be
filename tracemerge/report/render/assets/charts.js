// The flame graph, power against time, the steps, waiting by rank, and energy per token against concurrency.
if (data.flame) {
  const ROW = 24, LINE = 15, NARROWEST = 14, WRAPS = 72; // in pixels
  const FILLED = 0.6; // the part of a wrapped line that words fill
  const TELLING = 28, box = document.querySelector(".flame"); // a label of so many letters keeps what tells names apart
  for (const frame of data.flame) {
    frame.children = [];
    data.flame[frame.parent]?.children.push(frame);
  }
  let zoomed = [data.flame[0]], drawn = []; // the frames from the root to the one that fills the width, and all in sight

  // Neighbours that are too narrow for a name share one box, which zooms in on them.
  const withCrowds = (frames, scale) => {
    const groups = [], isNarrow = (frame) => frame.width * scale < NARROWEST;
    for (const frame of frames) {
      const last = groups.at(-1), joins = last && isNarrow(frame) && isNarrow(last.children[0]) && last.width * scale < box.clientWidth / 3;
      if (!joins) groups.push({ children: [], width: 0 });
      groups.at(-1).children.push(frame);
      groups.at(-1).width += frame.width;
    }
    return groups.map(({ children, width }) => children.length === 1 ? children[0] : {
      children, width, kind: "crowd", name: `${counted(children.length)} smaller boxes`, about: "Click to see them.",
      labels: [`${counted(children.length)} more`],
    });
  };

  const shortest = (frame) => frame.labels.find((name) => name.length <= TELLING);

  // A tall box wraps its name, or stands it upright. A low one takes the longest label that fits.
  const caption = (frame, pixels, height) => {
    const telling = frame.labels.slice(0, frame.labels.indexOf(shortest(frame)) + 1), room = pixels - 8;
    if (height > ROW) {
      const wrapped = pixels >= WRAPS && fitting(telling, Math.max(room * FILLED * (height / LINE - 2), room));
      if (wrapped) return [element("span", {}, ...breakable(wrapped)), element("b", {}, frame.short ?? "")];
      const upright = pixels >= NARROWEST - 1 && fitting(frame.labels, height - 8);
      return upright ? [element("span", { class: "upright" }, upright)] : [];
    }
    const withFigure = frame.short ? telling.map((name) => `${name} · ${frame.short}`) : [];
    return [fitting([...withFigure, ...frame.labels], room)];
  };

  const button = ({ path, frame, x, size, depth }, height) => {
    const pixels = size * box.clientWidth, about = `${frame.name}\n${frame.about}`;
    const made = element("button", {
      type: "button",
      class: `box-${frame.kind}${frame.unresolved ? " hatched" : ""}`,
      style: `top:${depth * ROW}px;height:${height - 1}px;left:${100 * x}%;width:${100 * size}%`,
      tabindex: pixels > 30 ? 0 : -1, // the arrow keys reach the narrow ones
      "data-tip": about,
    }, ...caption(frame, pixels, height));
    made.setAttribute(made.textContent ? "aria-description" : "aria-label", about);
    made.onfocus = () => made.matches(":focus-visible") && showTipAt(made, about);
    made.onclick = () => {
      zoomed = path;
      draw();
    };
    return made;
  };

  const add = (path, x, size, isLeaf) => drawn.push({ path, frame: path.at(-1), x, size, isLeaf, depth: path.length - 1 });

  const place = (path, x, scale) => {
    const frame = path.at(-1), isOpen = frame.kind !== "crowd" || path === zoomed;
    const children = isOpen ? withCrowds(frame.children, scale * box.clientWidth) : [];
    add(path, x, frame.width * scale, !children.length);
    for (const child of children) {
      if (child.width * scale * box.clientWidth >= 1) place([...path, child], x, scale);
      x += child.width * scale;
    }
  };

  // How far down a box must reach to hold its name's telling words, or 0 if one line will do or none can.
  const bottomNeeded = ({ frame, size, depth }) => {
    const pixels = size * box.clientWidth, length = textWidth(shortest(frame));
    if (length <= pixels - 8 || pixels < NARROWEST - 1) return 0;
    return depth * ROW + (pixels >= WRAPS ? (length / ((pixels - 8) * FILLED) + 3) * LINE : Math.max(length + 10, ROW));
  };

  const focused = () => drawn.find(({ made }) => made === document.activeElement);

  const draw = () => {
    const held = focused()?.frame;
    drawn = [];
    for (let depth = 1; depth < zoomed.length; depth++) add(zoomed.slice(0, depth), 0, 1, false);
    place(zoomed, 0, 1 / (zoomed.at(-1).width || 1));
    // If a name would lose its telling words, all boxes with nothing under them reach down, to make room.
    const bottom = Math.max(0, ...drawn.filter(({ isLeaf }) => isLeaf).map(bottomNeeded));
    const height = Math.max(bottom, ...drawn.map(({ depth }) => (depth + 1) * ROW));
    for (const each of drawn) each.made = button(each, each.isLeaf && bottom ? height - each.depth * ROW : ROW);
    box.replaceChildren(...drawn.map(({ made }) => made));
    box.style.height = `${height}px`;
    if (held) (drawn.find(({ frame }) => frame === held) ?? drawn[zoomed.length - 1]).made.focus({ preventScroll: true });
  };

  const move = (down, right) => () => {
    const from = focused(), level = drawn.filter(({ depth }) => depth === from.depth + down);
    const overlaps = ({ x, size }) => Math.min(x + size, from.x + from.size) - Math.max(x, from.x) > Math.min(size, from.size) / 2;
    (down ? level.find(overlaps) : level[level.indexOf(from) + right])?.made.focus();
  };
  onKeys(box, { ArrowLeft: move(0, -1), ArrowRight: move(0, 1), ArrowUp: move(-1, 0), ArrowDown: move(1, 0) });
  onWidth(box, draw);
}

// Empty an SVG and draw its axes. `across` gives the ticks, as [fraction of the width, label].
function axes(svg, height, top, unit, title, across) {
  const left = 56, right = svg.clientWidth - 16, bottom = height - 40;
  const x = (fraction) => left + fraction * (right - left), y = (value) => bottom - (value / top) * (bottom - 8);
  const label = (atX, atY, anchor, words) => element("text", { x: atX, y: atY, "text-anchor": anchor }, words);
  svg.setAttribute("height", height);
  svg.replaceChildren(label(x(0.5), height - 4, "middle", title));
  for (const value of ticks(0, top, 6)) {
    svg.append(element("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }));
    svg.append(label(left - 5, y(value) + 4, "end", `${counted(value)} ${unit}`));
  }
  for (const [fraction, words] of across) svg.append(label(x(fraction), bottom + 17, "middle", words));
  return { x, y };
}

if (data.power) {
  const svg = document.getElementById("scatter"), logs = data.power.map((kernel) => Math.log10(kernel.time_s));
  const low = Math.min(...logs) - 0.3, high = Math.max(...logs) + 0.3;
  const highest = (which) => Math.max(1, ...data.power.map((kernel) => kernel.watts[which]));
  const top = Math.min(1.05 * highest(2), 1.6 * highest(0));
  onWidth(svg, () => {
    const across = [], taken = [], roomy = svg.clientWidth / (high - low) > 220;
    for (let power = Math.floor(low); power <= high; power++) {
      for (const seconds of (roomy ? [1, 2, 5] : [1]).map((factor) => factor * 10 ** power)) {
        const fraction = (Math.log10(seconds) - low) / (high - low);
        if (fraction >= 0 && fraction <= 1) across.push([fraction, duration(seconds)]);
      }
    }
    const { x, y } = axes(svg, 330, top, "W", "Total time (logarithmic)", across);
    const points = data.power.map((kernel, n) => ({ kernel, cx: x((logs[n] - low) / (high - low)), cy: y(kernel.watts[0]) }));
    for (const { kernel, cx } of points) {
      svg.append(element("line", { class: "bounds", x1: cx, x2: cx, y1: y(kernel.watts[1]), y2: y(Math.min(kernel.watts[2], top)) }));
    }
    for (const { kernel, cx, cy } of [...points].reverse()) {
      svg.append(element("circle", { cx, cy, r: 4.5, class: kernel.unresolved ? "hollow" : "", "data-tip": `${kernel.name}\n${kernel.about}` }));
    }
    // Name the costliest, on whichever side the name covers no other name or point. The first may also stand above or below.
    for (const [n, { kernel, cx, cy }] of points.slice(0, 12).entries()) {
      const name = element("text", { class: "name" }, kernel.label);
      svg.append(name);
      const size = name.getComputedTextLength();
      const clear = ([from, level]) => from > x(0) && level > 6 && from + size < svg.clientWidth &&
        taken.every((other) => Math.abs(other.level - level) > 13 || other.to + 14 < from || from + size + 14 < other.from) &&
        points.every((other) => Math.abs(other.cy - level) > 9 || other.cx === cx || other.cx < from - 16 || from + size + 16 < other.cx);
      const centred = Math.min(cx - size / 2, svg.clientWidth - size - 1);
      const [from, level] = [[cx + 8, cy], [cx - 8 - size, cy], [centred, cy - 22], [centred, cy + 22]].slice(0, n < 3 ? 4 : 2).find(clear) ?? [];
      if (from === undefined) name.remove();
      else {
        name.setAttribute("x", from);
        name.setAttribute("y", level + 4);
        // A name above or below is wider than its point, so a line says which that is.
        if (level !== cy) name.before(element("line", { class: "leader", x1: cx + 3, y1: cy + Math.sign(level - cy) * 4, x2: cx + 9, y2: level - Math.sign(level - cy) * 6 }));
        taken.push({ level, from, to: from + size });
      }
    }
  });
}

if (data.steps) {
  const svg = document.getElementById("step-bars"), count = data.steps.at(-1).steps[1] + 1;
  const top = 1.05 * Math.max(1e-9, ...data.steps.map((bar) => bar.joules[2]));
  onWidth(svg, () => {
    const numbers = ticks(0, Math.max(count - 1, 0.5), svg.clientWidth / 90).filter(Number.isInteger);
    const { x, y } = axes(svg, 210, top, "J", "Step", numbers.map((step) => [(step + 0.5) / count, counted(step)]));
    for (const { steps: [first, last], joules: [work, idle, peak], skipped, about, moment } of data.steps) {
      const left = x(first / count), size = x((last + 1) / count) - left, width = size > 6 ? size - 1 : size;
      const part = (kind, from, to) =>
        element("rect", { class: kind, x: left, width, y: y(to), height: Math.max(y(from) - y(to), 0), "shape-rendering": "crispEdges" });
      const which = first === last ? `Step ${counted(first)}` : `Mean of steps ${counted(first)} to ${counted(last)}`;
      const attributes = { class: skipped ? "skipped" : "", "data-tip": `${which}${skipped ? " (warm-up)" : ""}\n${about}` };
      const mark = first < last ? [element("rect", { class: "measured", x: left, width: Math.max(width, 3), y: y(peak) - 1, height: 2 })] : [];
      if (moment && data.timeline) Object.assign(attributes, { "data-moment": JSON.stringify(moment), "data-link": "#timeline" });
      svg.append(element("g", attributes, part("behind", 0, top), part("work", 0, work), part("idle", work, work + idle), ...mark));
    }
  });
}

for (const [which, id] of data.waiting ? ["waited-bars", "caused-bars"].entries() : []) {
  const svg = document.getElementById(id), { bars, title } = data.waiting;
  const top = 1.05 * Math.max(1e-9, ...bars.map((bar) => bar.joules[which]));
  onWidth(svg, () => {
    const every = Math.ceil((60 * bars.length) / svg.clientWidth), middle = (n) => (n + 0.5) / bars.length;
    const across = bars.map((bar, n) => [middle(n), bar.tick]).filter((_, n) => n % every === 0);
    const { x, y } = axes(svg, 170, top, "J", which ? title : "", across), width = Math.min(0.8 * (x(1 / bars.length) - x(0)), 60);
    for (const [n, { joules, straggler, about }] of bars.entries()) {
      const kind = which ? (straggler ? "straggler" : "work") : "idle", height = Math.max(y(0) - y(joules[which]), 1);
      svg.append(element("rect", { class: kind, x: x(middle(n)) - width / 2, width, y: y(0) - height, height, "data-tip": about }));
    }
  });
}

if (data.concurrency) {
  const svg = document.getElementById("batch-curve"), doublings = Math.max(1, Math.ceil(Math.log2(data.concurrency.at(-1).batch)));
  const top = 1.05 * Math.max(1e-9, ...data.concurrency.map((point) => point.joules[2]));
  const fraction = (batch) => (Math.log2(batch) + 0.3) / (doublings + 0.6);
  onWidth(svg, () => {
    const across = Array.from({ length: doublings + 1 }, (_, n) => [fraction(2 ** n), counted(2 ** n)]);
    const { x, y } = axes(svg, 260, top, "J", "Requests decoding at once (logarithmic)", across);
    const at = ({ batch, joules }) => ({ cx: x(fraction(batch)), cy: y(joules[0]) });
    for (const point of data.concurrency) {
      const { cx, cy } = at(point);
      svg.append(element("line", { class: "bounds", x1: cx, x2: cx, y1: y(point.joules[1]), y2: y(point.joules[2]) }));
      svg.append(element("circle", { cx, cy, r: 4.5, "data-tip": point.about }));
    }
  });
}
