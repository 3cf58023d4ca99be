// Helpers for every page. Text only ever enters the document as text, never as markup.
"use strict";

function element(tag, attributes = {}, ...children) {
  const drawn = ["g", "line", "rect", "circle", "text"].includes(tag);
  const made = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const tip = document.getElementById("tip");
let followKeyboard = null; // while the keyboard holds the tooltip, this shows it again after a scroll

function showTip(x, y, words) {
  tip.hidden = !words;
  if (!words) return;
  tip.textContent = words;
  tip.style.left = "0";
  const below = y + 16 + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(4, Math.min(x + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${below ? y + 16 : y - tip.offsetHeight - 8}px`;
}

// Show a tooltip for the keyboard: at a point within the node, or else under it.
function showTipAt(node, words, within) {
  followKeyboard = () => {
    const box = node.getBoundingClientRect(), [x, y] = within ?? [0, box.height - 10];
    showTip(box.left + x, box.top + y, box.bottom > 0 && box.top < innerHeight && words);
  };
  followKeyboard();
}

function hideTip() {
  followKeyboard = null;
  tip.hidden = true;
}

// For screen readers, where the focus itself does not move.
const speak = (words) => (document.getElementById("spoken").value = words);

// Any element with `data-tip` has a tooltip.
for (const type of ["pointermove", "pointerdown"]) {
  document.addEventListener(type, (event) => {
    hideTip();
    showTip(event.clientX, event.clientY, event.target.closest?.("[data-tip]")?.dataset.tip);
  });
}
document.addEventListener("scroll", () => (followKeyboard ?? hideTip)());
document.addEventListener("focusout", () => followKeyboard && hideTip());
document.addEventListener("keydown", (event) => event.key === "Escape" && hideTip());

// Run the handler of each key that has one, unless it is part of a shortcut of the browser's.
function onKeys(node, handlers) {
  node.addEventListener("keydown", (event) => {
    if (!handlers[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    handlers[event.key]();
  });
}

// In an element with `data-walk`, the arrow keys go through the tooltips.
for (const chart of document.querySelectorAll("[data-walk]")) {
  let at = 0;
  const go = (to) => {
    const marks = chart.querySelectorAll("[data-tip]"), mark = marks[(at = Math.max(0, Math.min(to, marks.length - 1)))];
    if (!mark) return;
    mark.scrollIntoView({ block: "nearest", inline: "nearest" });
    showTipAt(mark, mark.dataset.tip);
    speak(mark.dataset.tip);
  };
  const row = () => chart.querySelector("tbody tr")?.querySelectorAll("[data-tip]").length ?? 1;
  chart.tabIndex = 0;
  chart.addEventListener("focus", () => chart.matches(":focus-visible") && go(at));
  onKeys(chart, {
    ArrowLeft: () => go(at - 1), ArrowRight: () => go(at + 1), ArrowUp: () => go(at - row()), ArrowDown: () => go(at + row()),
    Home: () => go(0), End: () => go(Infinity),
    Enter: () => chart.querySelectorAll("[data-tip]")[at]?.dispatchEvent(new MouseEvent("click", { bubbles: true })),
  });
}

// Links within the page are followed by hand, since in a notebook's frame they would load the notebook itself.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#'], [data-link]"), fragment = link?.dataset.link ?? link?.getAttribute("href");
  const section = fragment && document.querySelector(fragment);
  if (!section) return;
  event.preventDefault();
  if (self === top) history.pushState(history.state, "", fragment); // so that Back returns to where the reader was
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
});

// The bar of sections may take several lines, and must not cover a heading.
for (const bar of document.querySelectorAll("nav")) {
  onWidth(bar, () => (document.documentElement.style.scrollPaddingTop = `${bar.offsetHeight + 8}px`));
}

addEventListener("beforeprint", () => document.querySelectorAll("details.note, .warning details").forEach((note) => (note.open = true)));

// The first of these labels that fits so many pixels of a chart.
const ruler = document.createElement("canvas").getContext("2d");
ruler.font = "12px system-ui, sans-serif";
const textWidth = (words) => ruler.measureText(words).width;
const fitting = (labels, pixels) => (pixels > 12 && labels.find((label) => textWidth(label) <= pixels)) || "";

// A name's nodes, which wrap between its words.
const breakable = (name) => name.split(/(?<=[_…])|(?=\[)/).flatMap((word) => [word, element("wbr")]);

const counted = (number) => number.toLocaleString("en-US", { maximumFractionDigits: 9 });

// About `count` round numbers from low to high.
function ticks(low, high, count) {
  const rough = (high - low) / Math.max(count, 1), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough), found = [];
  for (let n = Math.ceil(low / step); n * step <= high; n++) found.push(n * step + 0);
  return found;
}

function duration(seconds) {
  const size = Math.abs(seconds);
  const [unit, scale] = size >= 0.9995 ? ["s", 1] : size >= 9.995e-4 ? ["ms", 1e3] : ["µs", 1e6];
  return `${counted(Number((seconds * scale).toPrecision(3)))} ${unit}`;
}

// Call `draw` now, and again whenever the width changes.
function onWidth(node, draw) {
  let width = node.clientWidth;
  draw();
  new ResizeObserver(() => {
    if (width !== node.clientWidth) requestAnimationFrame(draw);
    width = node.clientWidth;
  }).observe(node);
}
