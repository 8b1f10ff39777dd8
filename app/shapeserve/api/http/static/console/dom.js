// Builds elements. A string only ever becomes a text node, so nothing from a model is markup.

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "foreignObject"]);

/** Attributes that are false or missing are left out, and `onNAME` adds a listener. */
export function el(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (isGiven(value)) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(isGiven));
  return node;
}

export function button(text, onclick, kind) {
  return el("button", { type: "button", class: kind, onclick }, text);
}

export function submitButton(text) {
  return el("button", { class: "primary" }, text);
}

export function form(attributes, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return el("form", { ...attributes, onsubmit }, children);
}

export function field(label, control) {
  return el("label", { class: "field" }, el("span", {}, label), control);
}

export function checkbox(label, control) {
  control.type = "checkbox";
  return el("label", { class: "check" }, control, label);
}

export function option(value, text = value) {
  return el("option", { value }, text);
}

export function muted(text) {
  return el("p", { class: "muted" }, text);
}

export function stateBadge(state, text = state) {
  return el("span", { class: `state ${state}` }, text);
}

/** Calls `render` only with what differs from last time, so that polling disturbs no one. */
export function onChange(render) {
  let last;
  return (...values) => {
    const now = JSON.stringify(values, (_, each) => (typeof each === "bigint" ? `${each}` : each));
    if (now === last) return;
    last = now;
    render(...values);
  };
}

function isGiven(value) {
  return value !== undefined && value !== null && value !== false;
}
