// Helpers that build the page's elements. None parses HTML, so markup in a session's name is shown as plain text.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const muted = (...children) => html("p", { class: "muted" }, ...children);
const problem = (text = "") => html("p", { class: "problem", role: "alert" }, text);
const card = (title, ...children) => html("section", { class: "card" }, title && html("h2", {}, title), ...children);

function decimal(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? value.toExponential(2) : String(Number(value.toPrecision(4)));
}

const whole = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${Number((100 * share).toPrecision(2))}%`;
const decibels = (value) => (value === null ? "exact" : `${value.toFixed(1)} dB`);

function byteSize(size) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${Number((size / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

// These use reduce because Math.max(...values) overflows the stack on a long list.
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const flattened = (value) => [value].flat(Infinity);

function facts(pairs) {
  const items = pairs.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)));
  return html("dl", { class: "facts" }, items);
}

function bar(share) {
  const filled = html("span");
  filled.style.width = `${100 * Math.min(1, Math.max(0, share || 0))}%`;
  return html("span", { class: "bar", "aria-hidden": "true" }, filled);
}

// Marks a heading so that its column is hidden on a narrow screen.
const minor = (text) => ({ text, class: "minor" });

function table(headings, rows) {
  const kinds = headings.map((heading) => heading.class || "");
  const row = (tag, cells) => html("tr", {}, cells.map((cell, i) => html(tag, { class: kinds[i] }, cell)));
  const head = html("thead", {}, row("th", headings.map((heading) => heading.text ?? heading)));
  return html("div", { class: "scrolls" }, html("table", {}, head, html("tbody", {}, rows.map((cells) => row("td", cells)))));
}

// A card with a table of [name, item] pairs, which the user can filter by name. It shows 100 rows, and more on request.
// `controls` are more inputs for its top row, and `arrange` filters and sorts the pairs as those say.
function longTable(title, headings, pairs, cellsOf, { controls = [], arrange = (all) => all } = {}) {
  const step = 100;
  let shown = step;
  const holder = html("div");
  const tally = html("span", { class: "muted", role: "status" });
  const filter = html("input", { type: "search", placeholder: "Filter by name", "aria-label": `Filter ${title}` });
  const more = html("button", { click: () => show(shown + 5 * step) }, "Show more");
  function show(count) {
    shown = count;
    const matches = arrange(pairs).filter(([name]) => name.toLowerCase().includes(filter.value.toLowerCase()));
    holder.replaceChildren(table(headings, matches.slice(0, shown).map(cellsOf)));
    tally.textContent = `${whole(Math.min(shown, matches.length))} of ${whole(matches.length)}`;
    more.hidden = matches.length <= shown;
  }
  for (const control of [filter, ...controls]) control.addEventListener("input", () => show(step));
  show(step);
  return card("", html("div", { class: "row" }, html("h2", {}, title), tally, controls, filter), holder, more);
}

// navigator.clipboard exists only on https and localhost. Elsewhere the text is selected in a temporary field and copied.
async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const field = html("textarea", {}, text);
  document.body.append(field);
  field.select();
  document.execCommand("copy");
  field.remove();
}

function copyButton(text, label = "Copy") {
  const button = html("button", { title: text, "aria-live": "polite" }, label);
  button.addEventListener("click", async () => {
    button.textContent = await copyText(text).then(() => "Copied", () => "Not allowed");
    setTimeout(() => (button.textContent = label), 1500);
  });
  return button;
}

const command = (text) => html("div", { class: "command" }, html("code", {}, text), copyButton(text));
