// The pages of what has happened lately, the latest first.

import { button, finder, h, heading, link, path, span, state, table, time } from "./parts.js";

const TITLES = { events: "Events", audit: "Audit", commands: "Commands and jobs" };

const about = ({ stack, node, run }) => h("span.row",
  stack && link(["stacks", stack], stack),
  node && link(["nodes", node], node),
  run && link(["runs", run], h("code", run)));

const COLUMNS = {
  events: { Time: (event) => time(event.time), Kind: (event) => h("code.word", event.kind), Message: (event) => event.message, About: about },
  audit: { Time: (entry) => time(entry.time), Kind: (entry) => h("code.word", entry.kind), Message: (entry) => entry.message },
  commands: {
    Started: (run) => [time(run.started_at), h("small", `by ${run.operator}`)],
    What: (run) => (run.stack ? `the job ${run.stack}` : ["the command ", h("code", run.what)]),
    Outcome: (run) => [link(["runs", run.run], state(run.state)), h("small", run.message)],
    Took: (run) => run.took !== null && span(run.took),
  },
};

export const activity = ({ filters }, kind) => ({
  title: TITLES[kind] ?? "Activity",
  from: path("activity", kind),
  parts: [
    h("h1", "Activity"),
    heading(
      h("span.row", Object.entries(TITLES).map(([other, title]) => (other === kind ? h("span", title) : link(["activity", other], title)))),
      finder(filters, "Find by any word")),
    ({ shown, before }) => [
      table(shown, COLUMNS[kind], before ? "Nothing was found among the latest." : "Nothing was found."),
      h("p.row",
        filters.get("before") && button("Latest", () => filters.set("before", "")),
        before && button("Older", () => filters.set("before", before), `before ${before}`)),
    ],
  ],
});
