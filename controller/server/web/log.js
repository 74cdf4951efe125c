// A task's log. It opens at its end, and follows until the reader scrolls up.

import { button, h, number, searchBox, sleep } from "./parts.js";
import { call, Refusal } from "./session.js";
import { pieces, plainText, Terminal } from "./terminal.js";

/** Lines are drawn in blocks of so many, and only while the block is in sight. */
const BLOCK = 200;

/** Gives each part of the log to `take`, and goes on where it was after a break. */
async function read(from, signal, take) {
  let received = "";
  while (!signal.aborted) {
    try {
      const reader = (await call(`${from}?${received}`, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
      let rest = "";
      for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
        const whole = (rest + chunk.value).split("\n");
        rest = whole.pop();
        for (const part of whole.map((line) => JSON.parse(line))) {
          if (part === null) return;
          take(part);
          received = `attempt=${part.attempt}&position=${part.position}`;
        }
      }
    } catch (error) {
      if (error instanceof Refusal && error.status !== 404) throw error;
    }
    await sleep(1000);
  }
}

function drawLine(line) {
  const piece = ({ text, style }) => (style.colour || style.isBold ? h(`span.${style.colour || "plain"}${style.isBold ? ".bold" : ""}`, text) : text);
  return h("div", pieces(line).found.map(piece));
}

/** The scrolling box with the lines. */
class Screen {
  #content = h("div");
  element = Object.assign(h("pre", this.#content), { id: "log", tabIndex: 0, ariaLabel: "Log" });
  #lines;
  #inSight = new Set();
  #isFollowing = true;
  #scrolledTo = 0;
  #marked = -1;
  #observer = new IntersectionObserver((entries) => this.#see(entries), { root: this.element, rootMargin: "400px" });

  constructor(lines) {
    this.#lines = lines;
    this.element.addEventListener("scroll", () => {
      const { scrollTop, clientHeight, scrollHeight } = this.element;
      if (scrollTop + clientHeight >= scrollHeight - 4) this.#isFollowing = true;
      else if (scrollTop < this.#scrolledTo) this.#isFollowing = false;
      this.#scrolledTo = scrollTop;
    });
    new ResizeObserver(() => this.#isFollowing && this.follow()).observe(this.#content);
  }

  follow() {
    this.#isFollowing = true;
    this.element.scrollTop = this.element.scrollHeight;
    this.#scrolledTo = this.element.scrollTop;
  }

  /** After the lines from this one on have changed. */
  showFrom(line) {
    const blocks = this.#content.children;
    for (let block = Math.floor(line / BLOCK); block * BLOCK < this.#count(); block++) {
      if (!blocks[block]) {
        this.#content.append(h("div"));
        this.#observer.observe(blocks[block]);
      }
      if (this.#inSight.has(block)) this.#draw(block, line);
      else this.#reserve(block, `${Math.min(BLOCK, this.#count() - block * BLOCK)}lh`);
    }
  }

  mark(line) {
    this.element.querySelector(".marked")?.classList.remove("marked");
    this.#marked = line;
    if (line < 0) return;
    this.#isFollowing = false;
    const block = this.#draw(Math.floor(line / BLOCK), 0);
    const offset = block.children[line % BLOCK].getBoundingClientRect().top - this.element.getBoundingClientRect().top;
    this.element.scrollTop += offset - this.element.clientHeight / 2;
  }

  #count() {
    return this.#lines.length - (this.#lines.at(-1).raw ? 0 : 1);
  }

  #see(entries) {
    const blocks = [...this.#content.children];
    for (const { target, isIntersecting, boundingClientRect } of entries) {
      const block = blocks.indexOf(target);
      if (isIntersecting) {
        this.#inSight.add(block);
        this.#draw(block, 0);
      } else if (this.#inSight.delete(block)) {
        this.#reserve(block, `${boundingClientRect.height}px`);
      }
    }
  }

  #block(block) {
    return /** @type {HTMLElement} */ (this.#content.children[block]);
  }

  #reserve(block, height) {
    this.#block(block).replaceChildren();
    this.#block(block).style.height = height;
  }

  /** The lines before `from` stay as they are, and so does a selection in them. */
  #draw(block, from) {
    const element = this.#block(block);
    const first = block * BLOCK;
    const kept = Math.min(Math.max(from - first, 0), element.children.length);
    for (const line of [...element.children].slice(kept)) line.remove();
    element.append(...this.#lines.slice(first + kept, Math.min(first + BLOCK, this.#count())).map(drawLine));
    element.children[this.#marked - first]?.classList.add("marked");
    element.style.height = "";
    return element;
  }
}

/** It begins at the last match, which is the nearest to a failure. */
function search(lines, screen) {
  const result = Object.assign(h("span.dim"), { role: "status" });
  let current = -1;
  const box = searchBox("Find in the log", () => {
    current = -1;
    move(-1);
  });
  const move = (direction) => {
    const wanted = box.value.toLowerCase();
    const matches = wanted ? [...lines.keys()].filter((at) => plainText(lines[at]).toLowerCase().includes(wanted)) : [];
    const next = direction < 0 ? matches.findLast((at) => at < current) ?? matches.at(-1) : matches.find((at) => at > current) ?? matches[0];
    current = next ?? -1;
    result.textContent = wanted && `${number(matches.indexOf(current) + 1)} of ${number(matches.length)} lines`;
    screen.mark(current);
  };
  box.addEventListener("keydown", ({ key, shiftKey }) => key === "Enter" && move(shiftKey ? 1 : -1));
  return [box, button("Earlier", () => move(-1)), button("Later", () => move(1)), result];
}

function download(name, parts) {
  const href = URL.createObjectURL(new Blob(parts, { type: "text/plain" }));
  Object.assign(h("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Gives the log's `element`, and `isEmpty`, which is a promise of whether the run has ended with no attempt in it. */
export function liveLog(from, signal, fileName) {
  const terminal = new Terminal();
  const screen = new Screen(terminal.lines);
  const saved = [];
  const tools = h("div.row.tools", search(terminal.lines, screen), button("Follow", () => screen.follow()), button("Download", () => download(fileName, saved)));
  const element = Object.assign(h("div", tools, h("div.card", screen.element)), { hidden: true });
  let attempt = 0;
  let decoder;
  const take = (part) => {
    const changedFrom = terminal.lines.length - 1;
    if (part.attempt !== attempt) {
      attempt = part.attempt;
      decoder = new TextDecoder();
      terminal.writeHeading(`attempt ${attempt}`);
    }
    const text = atob(part.data);
    const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
    saved.push(bytes);
    terminal.write(decoder.decode(bytes, { stream: true }));
    element.hidden = false;
    screen.showFrom(changedFrom);
  };
  return { element, isEmpty: read(from, signal, take).then(() => attempt === 0, () => false) };
}
