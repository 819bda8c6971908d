// Fitting the page to the screen and to paper: pagination, tables and overlapping labels.

const MAX_PRINTED_ITEMS = 500;

const pagers = new Map();
let isPrinting = false;

// Calls `show` with a page of `items` whenever the reader turns to one. Paper gets one long page.
function paginate(section, items, pageSize, show) {
  let first = 0;
  function showPage(index = first) {
    first = index;
    const [start, size] = isPrinting ? [0, MAX_PRINTED_ITEMS] : [first, pageSize];
    const end = Math.min(start + size, items.length);
    position.textContent = [start + 1, end].map(formatInteger).join(" to ");
    position.textContent += ` of ${formatInteger(items.length)}`;
    previous.disabled = start === 0;
    next.disabled = end === items.length;
    pager.hidden = items.length <= size;
    show(items.slice(start, end));
  }
  const pager = section.querySelector(".pager");
  const position = createElement("span");
  const [previous, next] = [
    createElement("button", { onclick: () => showPage(first - pageSize) }, "Previous"),
    createElement("button", { onclick: () => showPage(first + pageSize) }, "Next"),
  ];
  pager.replaceChildren(position, previous, next);
  pagers.set(section, showPage);
  showPage();
}

function setPrinting(value) {
  isPrinting = value;
  for (const showPage of pagers.values()) showPage();
  for (const node of document.querySelectorAll(value ? "details:not([open])" : ".printed")) {
    node.open = value;
    node.classList.toggle("printed", value);
  }
}

// A table that is wider than its container becomes a list of cards, each with all its values.
function fitTable(container) {
  container.classList.remove("stacked");
  container.classList.toggle("stacked", container.scrollWidth > container.clientWidth);
}

// Hides each label in a chart that would touch an earlier one.
function hideOverlappingLabels(plot) {
  const labels = [...plot.querySelectorAll("text")];
  const boxes = labels.map((label) => label.getBoundingClientRect());
  const shown = [];
  const intersects = (a, b) =>
    a.left < b.right + 2 && b.left < a.right + 2 && a.top < b.bottom && b.top < a.bottom;
  boxes.forEach((box, index) => {
    const overlaps = shown.some((other) => intersects(box, other));
    labels[index].style.visibility = overlaps ? "hidden" : "";
    if (!overlaps) shown.push(box);
  });
}

function fitPage() {
  document.querySelectorAll(".fit").forEach(fitTable);
  document.querySelectorAll(".plot").forEach(hideOverlappingLabels);
}

addEventListener("resize", fitPage);
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
matchMedia("print").addEventListener("change", fitPage);
