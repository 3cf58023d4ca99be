// One host's power under one process's regions, on a canvas that zooms.
if (data.timeline) {
  const LEFT = 52, RIGHT = 8, LANE = 20, MOST_LANES = 12, POWER = 210, STATE = 64, AXIS = 24, NARROWEST_S = 2e-5;
  const box = document.getElementById("timeline"), canvas = box.querySelector("canvas"), pen = canvas.getContext("2d");
  const control = (name) => box.querySelector(`[name=${name}]`);
  const colour = (name) => getComputedStyle(box).getPropertyValue(name);
  let host, line, states, lanes, whole, view, peak, longest, drag = null;
  let marked = null; // the step or request that a link led to: its `name`, `start` and `end`
  let cursor = null; // the keyboard's place: a `row`, which is a lane or else the power, and a `time`

  const width = () => canvas.clientWidth - LEFT - RIGHT;
  const xOf = (time) => LEFT + ((time - view[0]) / (view[1] - view[0])) * width();
  const timeAt = (x) => view[0] + ((x - LEFT) / width()) * (view[1] - view[0]);

  const offer = (name, labels, values = labels) => {
    control(name).replaceChildren(...labels.map((label, n) => new Option(label, values[n])));
    control(name).parentNode.hidden = labels.length < 2;
  };

  // A value that stands for a long time without readings was not measured.
  const periodAt = (n) => (line.time[n + 1] - line.time[n]) / line.readings[n];
  const inGap = (n) => periodAt(n) > longest;

  // The last reading that began by this time.
  const readingAt = (time) => {
    let low = -1, high = line.time.length;
    while (high - low > 1) {
      const middle = (low + high) >> 1;
      if (line.time[middle] <= time) low = middle;
      else high = middle;
    }
    return low;
  };

  // A lane for each depth, and more where calls of one depth overlap.
  const packed = (pid, starts, ends) => {
    const depths = [], spans = host.spans;
    const calls = [...spans.pid.keys()].filter((n) => spans.pid[n] === pid && starts[n] !== null);
    for (const n of calls.sort((a, b) => starts[a] - starts[b])) {
      const call = { n, start: starts[n], end: ends[n] }, own = (depths[host.paths[spans.path[n]][1]] ??= []);
      const free = own.find((lane) => lane.at(-1).end <= call.start + 2e-6);
      if (free) free.push(call);
      else own.push([call]);
    }
    return depths.flat();
  };

  const chooseHost = () => {
    host = data.timeline.hosts[Math.max(control("host").selectedIndex, 0)];
    offer("line", host.lines.map((each) => each.label));
    offer("process", host.processes.map((each) => each[1]));
    control("when").parentNode.hidden = host.spans.first.every((time) => time === null);
    const times = host.lines.flatMap((each) => [each.time[0], each.time.at(-1)]);
    for (const edge of ["start", "end", "last"]) times.push(...host.spans[edge].filter((time) => time !== null));
    whole = view = times.length ? [Math.min(...times), Math.max(...times) + NARROWEST_S] : [0, data.timeline.seconds || 1];
    choose();
  };

  const choose = () => {
    const spans = host.spans, pid = host.processes[control("process").selectedIndex]?.[0];
    const onDevice = !control("when").parentNode.hidden && control("when").value === "work";
    const all = onDevice ? packed(pid, spans.first, spans.last) : packed(pid, spans.start, spans.end);
    lanes = all.slice(0, MOST_LANES);
    line = host.lines[control("line").selectedIndex];
    peak = line && 1.05 * [...line.measured, ...(line.reconstructed ?? [])].reduce((a, b) => Math.max(a, b), 1);
    const periods = line?.time.slice(1).map((_, n) => periodAt(n)).sort((a, b) => a - b);
    longest = line && host.gaps ? 5 * periods[periods.length >> 1] : Infinity;
    // One sensor's state, or under a sum that of each.
    states = host.states.filter((each) => each.label === line?.label || line?.label.startsWith("Sum of"));
    for (const key of box.querySelectorAll("[data-state]")) key.hidden = !states.some((each) => each[key.dataset.state]);
    for (const key of box.querySelectorAll("[data-line]")) key.hidden = !line?.[key.dataset.line];
    control("note").value = [
      data.timeline.all_hosts > data.timeline.hosts.length && `Drawn for ${data.timeline.hosts.length} of ${counted(data.timeline.all_hosts)} hosts.`,
      host.lacking > 0 && `${counted(host.lacking)} of this host's calls are not drawn, so a gap need not be a pause.`,
      all.length > MOST_LANES && `Only the outer ${MOST_LANES} rows of regions are drawn.`,
    ].filter(Boolean).join(" ");
    cursor = null;
    draw();
  };

  const joinedName = (calls) => `${counted(calls)} calls, too many to draw singly`;
  const readingsInView = () => [Math.max(readingAt(view[0]), 0), Math.min(readingAt(view[1]), line.time.length - 2)];
  const mostReadings = () => {
    const [first, last] = readingsInView();
    return line.readings.slice(first, last + 1).reduce((a, b) => Math.max(a, b), 1);
  };

  // Say what this view lacks. A long run has single readings and calls only around a few moments.
  const explain = () => {
    const most = line ? mostReadings() : 1;
    const joined = lanes.flat().some((call) => host.spans.calls[call.n] > 1 && call.end > view[0] && call.start < view[1]);
    control("measured").value = most > 1 ? `(means of up to ${counted(most)} readings)` : "(the sensor's readings)";
    const lacks = [most > 1 && "readings are averaged", joined && "calls are joined into grey boxes"].filter(Boolean).join(" and ");
    const seconds = `${Math.max(Math.floor(view[0]), 0)}:${Math.max(Math.ceil(view[1]), 1)}`;
    const isNamed = data.timeline.all_hosts < 2 && view[1] - view[0] < (whole[1] - whole[0]) / 2; // each host counts from its own start
    control("detail").replaceChildren(...(lacks ? [
      `Here, ${lacks}. This page has single ones only around the start, the middle and the costliest moments. For others, merge with `,
      element("code", {}, `--window ${isNamed ? seconds : "START:END"}`), " and open the trace.",
    ] : []));
  };

  const drawMark = (bottom) => {
    const left = Math.max(xOf(marked.start), LEFT), right = Math.min(xOf(marked.end), LEFT + width());
    if (right < left) return;
    pen.fillStyle = "#e3a43b30";
    pen.fillRect(left, 0, right - left, bottom);
    pen.strokeStyle = colour("--caution");
    pen.strokeRect(left, 0.5, right - left, bottom);
  };

  const drawLanes = () => {
    pen.textAlign = "left";
    lanes.forEach((lane, row) => {
      for (const call of lane) {
        if (call.end < view[0] || call.start > view[1]) continue;
        const left = Math.max(xOf(call.start), LEFT), size = Math.min(xOf(call.end), LEFT + width()) - left;
        const path = host.spans.path[call.n], calls = host.spans.calls[call.n];
        const name = fitting(calls > 1 ? [joinedName(calls), `${counted(calls)} calls`] : host.paths[path][0], size - 6);
        pen.fillStyle = calls > 1 ? colour("--rule") : `hsl(${(210 + path * 137.5) % 360} 55% 79%)`;
        pen.fillRect(left, row * LANE, size > 4 ? size - 1 : Math.max(size, 0.5), LANE - 2);
        pen.fillStyle = colour("--ink");
        if (name) pen.fillText(name, left + 3, row * LANE + 9);
      }
    });
  };

  const drawPower = (bottom) => {
    const yOf = (watts) => bottom - (watts / peak) * (POWER - 12);
    pen.textAlign = "right";
    for (const watts of ticks(0, peak, 5)) {
      pen.fillStyle = colour("--rule");
      pen.fillRect(LEFT, Math.round(yOf(watts)), width(), 1);
      pen.fillStyle = colour("--soft");
      pen.fillText(`${counted(watts)} W`, LEFT - 5, yOf(watts), LEFT - 5);
    }
    const [first, last] = readingsInView();
    if (last < first) return;
    // The whole view is averaged alike, or stretches of single readings would look like bursts.
    const most = mostReadings();
    const trace = (values, skips = () => false) => {
      pen.beginPath();
      for (let n = first, next; n <= last; n = next) {
        let readings = 0, joules = 0;
        for (next = n; next <= last && (next === n || (readings + line.readings[next] <= most && !inGap(n) && !inGap(next))); next++) {
          readings += line.readings[next];
          joules += values[next] * (line.time[next + 1] - line.time[next]);
        }
        const y = yOf(joules / (line.time[next] - line.time[n]) || values[n]);
        pen.lineTo(xOf(line.time[n]), y);
        pen[skips(n) ? "moveTo" : "lineTo"](xOf(line.time[next]), y);
      }
    };
    pen.save();
    pen.beginPath();
    pen.rect(LEFT, bottom - POWER, width(), POWER);
    pen.clip();
    if (line.reconstructed) {
      pen.strokeStyle = pen.fillStyle = colour("--work");
      trace(line.reconstructed);
      pen.stroke();
      pen.lineTo(xOf(line.time[last + 1]), bottom);
      pen.lineTo(xOf(line.time[first]), bottom);
      pen.globalAlpha = 0.2;
      pen.fill();
    }
    pen.globalAlpha = 0.85;
    pen.strokeStyle = colour("--ink");
    trace(line.measured, inGap);
    pen.stroke();
    pen.restore();
  };

  // Per cent and degrees share one scale.
  const drawStates = (bottom) => {
    const yOf = (value) => bottom - (value / 100) * (STATE - 18);
    pen.textAlign = "right";
    for (const value of [0, 100]) {
      pen.fillStyle = colour("--rule");
      pen.fillRect(LEFT, Math.round(yOf(value)), width(), 1);
      pen.fillStyle = colour("--soft");
      pen.fillText(value ? "100" : "%, °C", LEFT - 5, yOf(value), LEFT - 5);
    }
    pen.save();
    pen.beginPath();
    pen.rect(LEFT, bottom - STATE, width(), STATE + 1);
    pen.clip();
    for (const key of box.querySelectorAll("[data-state]")) {
      pen.strokeStyle = getComputedStyle(key.firstChild).backgroundColor;
      for (const each of states) {
        pen.beginPath();
        each[key.dataset.state]?.forEach((value, n) => pen.lineTo(xOf(each.time[n]), yOf(value)));
        pen.stroke();
      }
    }
    pen.restore();
  };

  const draw = () => {
    const below = states.length ? STATE : 0, bottom = lanes.length * LANE + (line ? POWER : 4) + below;
    canvas.style.height = `${bottom + AXIS}px`;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = (bottom + AXIS) * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    pen.textBaseline = "middle";
    if (marked) drawMark(bottom);
    drawLanes();
    if (line) drawPower(bottom - below);
    if (below) drawStates(bottom);
    pen.textAlign = "center";
    pen.fillStyle = colour("--soft");
    for (const time of ticks(...view, Math.max(width() / 80, 3))) {
      pen.fillRect(xOf(time), bottom, 1, 4);
      pen.fillText(`${counted(time)} s`, Math.min(xOf(time), LEFT + width() - 10), bottom + 14);
    }
    if (drag) {
      pen.fillStyle = "#2f6fb733";
      pen.fillRect(drag[0], 0, drag[1] - drag[0], bottom);
    }
    if (cursor && document.activeElement === canvas) {
      pen.fillStyle = colour("--ink");
      pen.fillRect(xOf(cursor.time) - 1, cursor.row * LANE, 2, lanes[cursor.row] ? LANE - 2 : POWER);
    }
    const decimals = Math.max(2 - Math.floor(Math.log10(view[1] - view[0])), 0);
    control("range").value = `${view.map((time) => (Number(time.toFixed(decimals)) + 0).toFixed(decimals)).join(" s to ")} s`;
    control("marked").value = marked && marked.end > view[0] && marked.start < view[1] ? `${marked.name} is marked.` : "";
    explain();
  };

  const show = (start, end) => {
    const length = Math.min(Math.max(end - start, NARROWEST_S), whole[1] - whole[0]);
    const left = Math.max(whole[0], Math.min(start, whole[1] - length));
    view = [left, left + length];
    draw();
  };
  const zoom = (factor, about = (view[0] + view[1]) / 2) => show(...view.map((time) => about + (time - about) * factor));
  const pan = (part) => show(...view.map((time) => time + part * (view[1] - view[0])));

  const describe = (time, row) => {
    const lane = lanes[row];
    if (lane) {
      const slack = (view[1] - view[0]) / width(), near = (room) => lane.find((c) => c.start - room <= time && time <= c.end + room);
      const call = near(0) ?? near(slack), spans = host.spans;
      if (!call) return "";
      if (spans.calls[call.n] > 1) return `${joinedName(spans.calls[call.n])}\n${duration(call.end - call.start)} from the first to the last`;
      const brief = spans.energy[call.n] && spans.time_s[call.n] > 0 && spans.time_s[call.n] < host.blur_s;
      return [
        host.paths[spans.path[call.n]][2],
        [duration(call.end - call.start), spans.energy[call.n]].filter(Boolean).join(": "),
        brief && "Too brief for the sensor: estimated from similar work.",
      ].filter(Boolean).join("\n");
    }
    const n = line ? readingAt(time) : -1;
    if (n < 0 || n === line.time.length - 1) return ""; // nothing is drawn before the first time or after the last
    if (inGap(n)) return "No readings here";
    const watts = ["measured", "reconstructed"].filter((key) => line[key]).map((key) => `${counted(Math.round(line[key][n]))} W ${key}`);
    const own = states.length === 1 && states[0], at = own && Math.max(own.time.findLastIndex((each) => each <= time), 0);
    if (own?.utilization) watts.push(`${own.utilization[at]}% utilisation`);
    if (own?.temperature) watts.push(`${own.temperature[at]} °C`);
    const mean = line.readings[n] > 1 ? `, the mean of ${counted(line.readings[n])} readings` : "";
    return [`${line.time[n].toFixed(3)} s${mean}`, ...watts].join("\n");
  };

  // The keyboard stops in the middle of each call, or of each reading.
  const stops = (row) =>
    lanes[row]?.map((call) => (call.start + call.end) / 2) ?? line?.time.slice(1).map((time, n) => (time + line.time[n]) / 2) ?? [];

  // Go to the stop of a row that is nearest to a time, and then some stops further.
  const goTo = (wanted, time, further = 0) => {
    const row = Math.max(0, Math.min(wanted, lanes.length - !line)), times = stops(row);
    if (!times.length) return;
    const nearest = times.reduce((best, each, n) => (Math.abs(each - time) < Math.abs(times[best] - time) ? n : best), 0);
    cursor = { row, time: times[Math.max(0, Math.min(nearest + further, times.length - 1))] };
    const half = (view[1] - view[0]) / 2;
    show(...(cursor.time < view[0] || cursor.time > view[1] ? [cursor.time - half, cursor.time + half] : view));
    const words = describe(cursor.time, row);
    showTipAt(canvas, words, [xOf(cursor.time), row * LANE + 6]);
    speak(words);
  };
  const step = (down, further) => () => goTo((cursor?.row ?? 0) + down, cursor?.time ?? view[0], further);
  const zoomBy = (factor) => () => {
    zoom(factor, cursor?.time);
    step(0, 0)();
  };
  onKeys(canvas, {
    ArrowLeft: step(0, -1), ArrowRight: step(0, 1), ArrowUp: step(-1, 0), ArrowDown: step(1, 0),
    PageUp: step(0, -20), PageDown: step(0, 20), Home: step(0, -Infinity), End: step(0, Infinity),
    "+": zoomBy(0.5), "=": zoomBy(0.5), "-": zoomBy(2), 0: zoomBy(1e12),
  });
  canvas.onfocus = () => canvas.matches(":focus-visible") && step(0, 0)();
  canvas.onblur = () => draw();

  const pointedAt = (event) => describe(timeAt(event.offsetX), Math.floor(event.offsetY / LANE));
  canvas.onpointerdown = (event) => {
    drag = [event.offsetX, event.offsetX];
    canvas.setPointerCapture(event.pointerId);
    canvas.dataset.tip = pointedAt(event);
  };
  canvas.onpointermove = (event) => {
    canvas.dataset.tip = drag || event.offsetX < LEFT ? "" : pointedAt(event);
    if (!drag) return;
    drag[1] = event.offsetX;
    draw();
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    const ends = event.type === "pointerup" && drag && Math.abs(drag[1] - drag[0]) > 4 ? drag.sort((a, b) => a - b).map(timeAt) : view;
    drag = null;
    show(...ends);
  };
  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(Math.exp(Math.max(-0.4, Math.min(event.deltaY / 100, 0.4))), timeAt(event.offsetX));
  };
  canvas.ondblclick = control("all").onclick = () => show(...whole);
  control("in").onclick = () => zoom(0.5);
  control("out").onclick = () => zoom(2);
  control("left").onclick = () => pan(-0.5);
  control("right").onclick = () => pan(0.5);
  control("host").onchange = chooseHost;
  for (const name of ["line", "process", "when"]) control(name).onchange = choose;

  // Anything with `data-moment` leads here, and shows its time with some of what is around it.
  document.addEventListener("click", (event) => {
    const moment = event.target.closest("[data-moment]")?.dataset.moment;
    if (!moment) return;
    const [name, ...edges] = JSON.parse(moment), [start, end] = edges.map((ns) => (ns - data.timeline.start_ns) / 1e9);
    const margin = Math.max(end - start, host.blur_s);
    marked = { name, start, end };
    cursor = null;
    show(start - margin, end + margin);
  });

  offer("host", data.timeline.hosts.map((each) => each.label), data.timeline.hosts.map((each) => each.name));

  // Left to itself, a browser would restore the menus on Back without a word, and the chart would be another host's.
  const MENUS = ["host", "line", "process", "when"], kept = history.state?.menus ?? [];
  const restore = (name) => {
    const index = kept[MENUS.indexOf(name)];
    if (index < control(name).length) control(name).selectedIndex = index;
  };
  box.onchange = () => {
    try {
      history.replaceState({ menus: MENUS.map((name) => control(name).selectedIndex) }, "");
    } catch {} // a notebook's frame has no history
  };
  restore("host");
  chooseHost();
  if (kept.length) {
    MENUS.forEach(restore);
    choose();
  }
  onWidth(canvas, draw);
}
