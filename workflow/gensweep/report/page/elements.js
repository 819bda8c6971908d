// Building the page. Text only ever enters it as text nodes.

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const createBadge = (kind, text) => createElement("span", { className: `badge ${kind}` }, text);

// The section with this id, or null. It is shown only if the sweep has something to put in it.
function toggleSection(id, hasData) {
  const section = document.getElementById(id);
  section.hidden = !hasData;
  return hasData ? section : null;
}

// Offers `choices` in `select`, and calls `show` with the chosen one, now and on each change.
function bindSelect(select, choices, getLabel, initial, show) {
  select.replaceChildren(...choices.map((choice) => new Option(getLabel(choice))));
  select.selectedIndex = Math.max(0, choices.indexOf(initial));
  select.onchange = () => show(choices[select.selectedIndex]);
  select.onchange();
}

function bindCellSelect(section, choices, show, initial = null) {
  initial ??= choices.find(({ row }) => row.chosen) ?? choices.find(({ row }) => row.recommended);
  const getLabel = (cell) => getCellName(cell) + getCellWarning(cell);
  bindSelect(section.querySelector("select.cell"), choices, getLabel, initial, show);
}

const tooltip = document.getElementById("tooltip");

// Shows the lines that `listLines` returns while the pointer is on `node`, or after a tap on it.
function attachTooltip(node, listLines) {
  node.onpointerenter = ({ clientX, clientY }) => {
    tooltip.textContent = listLines().join("\n");
    Object.assign(tooltip, { hidden: false }).style.left = 0;
    const { clientWidth, clientHeight } = document.documentElement;
    tooltip.style.left = `${Math.min(clientX + 12, clientWidth - tooltip.offsetWidth - 4)}px`;
    tooltip.style.top = `${Math.min(clientY + 12, clientHeight - tooltip.offsetHeight - 4)}px`;
  };
  node.onpointerleave = ({ pointerType }) => (tooltip.hidden = pointerType !== "touch");
  return node;
}

addEventListener("scroll", () => (tooltip.hidden = true));

function createCodeBlock(code) {
  const block = createElement("pre", {}, code);
  const button = createElement("button", {}, "Copy");
  button.onclick = async () => {
    getSelection().selectAllChildren(block);
    try {
      await navigator.clipboard.writeText(code);
      button.textContent = "Copied";
    } catch {
      // A page served over plain HTTP has no clipboard access.
      button.textContent = "Selected";
    }
  };
  return createElement("div", { className: "code" }, block, button);
}

function createShipBlock(cell) {
  return createElement(
    "div",
    {},
    createCodeBlock(cell.shipCommand),
    createElement(
      "p",
      { className: "muted" },
      ...(hasFailedGate(cell)
        ? [createBadge("warn", "⚠ this cell did not pass the quality gate")]
        : []),
      `Run this where ${cell.row.run ?? "the sweep"} ran. `,
      "It writes a directory whose run.py needs no gensweep.",
    ),
  );
}
