// Makes lines with colours of what a program has written for a terminal.

/** A longer line is broken, since a browser lays a line out whole. */
const LONGEST = 4000;

// biome-ignore lint/suspicious/noControlCharactersInRegex: they are what it is to find
const CONTROL = /\x1b\[([0-9;:?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b\(.|[\x00-\x08\x0b-\x1f\x7f]/g;

const COLOURS = ["black", "red", "green", "yellow", "blue", "magenta", "cyan", "white"];

const PLAIN = { colour: "", isBold: false };

/** Backgrounds and the larger palettes are left out, since they may not be readable on the page. */
function restyle(before, parameters) {
  const codes = parameters.split(";").map(Number);
  let style = before;
  while (codes.length) {
    const code = codes.shift();
    if (code === 0) style = PLAIN;
    else if (code === 1 || code === 22) style = { ...style, isBold: code === 1 };
    else if (code === 38 || code === 48) codes.splice(0, codes[0] === 5 ? 2 : 4);
    else if ((code >= 30 && code <= 39) || (code >= 90 && code <= 97)) style = { ...style, colour: COLOURS[code % 10] ?? "" };
  }
  return style;
}

/** Gives a line's pieces, each with its style, and the style at its end. */
export function pieces(line) {
  const found = [];
  let style = line.style;
  let from = 0;
  for (const control of line.raw.matchAll(CONTROL)) {
    found.push({ text: line.raw.slice(from, control.index), style });
    if (control[2] === "m") style = restyle(style, control[1]);
    from = control.index + control[0].length;
  }
  found.push({ text: line.raw.slice(from), style });
  return { found: found.filter(({ text }) => text), style };
}

export const plainText = (line) => line.raw.replace(CONTROL, "");

/** What comes after a carriage return replaces the line, as with a progress bar. */
const overwritten = (raw) => raw.slice(raw.replace(/\r+$/, "").lastIndexOf("\r") + 1);

export class Terminal {
  /** Each has its `raw` text and the `style` at its start. The last one may yet grow. */
  lines = [{ raw: "", style: PLAIN }];

  write(text) {
    for (const [at, part] of text.split("\n").entries()) {
      if (at > 0) this.#newLine();
      let rest = overwritten(this.lines.at(-1).raw + part);
      for (; rest.length > LONGEST; rest = rest.slice(LONGEST)) {
        this.lines.at(-1).raw = rest.slice(0, LONGEST);
        this.#newLine();
      }
      this.lines.at(-1).raw = rest;
    }
  }

  /** A line of its own, whatever state the program has left the terminal in. */
  writeHeading(text) {
    if (this.lines.at(-1).raw) this.#newLine();
    this.write(`\x1b[0;1m${text}\x1b[0m\n`);
  }

  #newLine() {
    const last = this.lines.at(-1);
    this.lines.push({ raw: "", style: last.raw.includes("\x1b") ? pieces(last).style : last.style });
  }
}
