// The pages of what differs: between two revisions, and between a node that has drifted and its stack.

import { h, heading, link, number, path } from "./parts.js";

const KINDS = { "+": "added", "-": "removed", "@": "dim" };

/** The first two lines of a unified diff only repeat the path. */
const lines = (diff) => h("pre.diff", diff.trimEnd().split("\n").slice(2).map((line) => h(`div.${KINDS[line[0]] ?? "same"}`, line)));

function entry({ step, nodes, count, note, changes }) {
  const names = nodes.map((node, at) => [at > 0 && ", ", link(["nodes", node], node)]);
  return [
    heading([step, " on ", names, count > nodes.length && ` and ${number(count - nodes.length)} more`]),
    h("div.card.changes",
      note && h("p.dim", note),
      changes.map(({ summary, diff }) => [h("p", summary), diff && lines(diff)]),
      !note && !changes.length && h("p.dim", "Nothing differs any more.")),
  ];
}

function entries({ found, shown, has_diffs }, none) {
  return [
    !has_diffs && h("p.notice", "The diffs of files and scripts need the role deployer."),
    shown.length ? shown.map(entry) : h("div.card", h("p.dim", none)),
    found > shown.length && h("p.dim", `${number(found - shown.length)} more nodes have changes of their own to these steps.`),
  ];
}

function picker(stack, from, to) {
  const field = (name, value) => Object.assign(document.createElement("input"), { type: "number", min: "1", required: true, value, ariaLabel: name });
  const older = field("From revision", from);
  const newer = field("To revision", to);
  const form = h("form.row.picker", "From revision", older, "to", newer, h("button", "Compare"));
  form.onsubmit = (event) => {
    event.preventDefault();
    location.hash = `#/${path("diff", stack, older.value, newer.value)}`;
  };
  return form;
}

export const revisions = (_, stack, from, to) => ({
  title: `Revisions ${from} and ${to} of ${stack}`,
  from: path("stacks", stack, "diff", from, to),
  isCostly: true,
  top: [h("h1", link(["stacks", stack], stack), `: from revision ${from} to ${to}`), picker(stack, from, to)],
  parts: [(diff) => entries(diff, "Both give today's nodes the same.")],
});

export const drift = (_, stack, node) => ({
  title: `Drift of ${stack} on ${node}`,
  from: path("stacks", stack, "drift", node),
  isCostly: true,
  top: [
    h("h1", link(["stacks", stack], stack), ": drift on ", link(["nodes", node], node)),
    h("p.dim", "This is what a deploy would do to repair it. Lines with - are on the node, and lines with + are the stack's."),
  ],
  parts: [(diff) => entries(diff, "The node reports no drift.")],
});
