// Markdown as elements. Only text nodes hold the model's text, so none of it can be HTML, and an
// image stays a link, so that nothing is fetched.
function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {className, textContent: text}));
}

function addCopyButton(parent, textOf) {
  const button = add(parent, "button", "copy", "Copy");
  button.onclick = async () => {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(textOf());
    } else {  // A page that came from another machine over plain HTTP has no clipboard object.
      const field = add(document.body, "textarea", "", textOf());
      field.select();
      document.execCommand("copy");
      field.remove();
    }
    button.textContent = "Copied";
    setTimeout(() => button.textContent = "Copy", 1500);
  };
}

const INLINE = new RegExp([
  /\\(?<escaped>[\\`*_[\]()#|~])/, /(?<ticks>`+)(?<code>.+?)\k<ticks>/,
  /\*\*(?<strong>\S.*?)\*\*(?!\*)/, /~~(?<del>\S.*?)~~/,
  /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.*?\S)?)\k<mark>(?!\w)/,
  /!?\[(?<label>[^[\]\n]*)\]\((?<url>https?:\/\/[^\s)]+)\)/,
].map(part => part.source).join("|"), "g");

function addInline(parent, text) {
  let at = 0;
  for (const {0: all, index, groups} of text.matchAll(INLINE)) {
    parent.append(text.slice(at, index));
    at = index + all.length;
    const style = ["strong", "em", "del"].find(tag => groups[tag]);
    if (style) addInline(add(parent, style), groups[style]);
    else if (groups.code) add(parent, "code", "", groups.code);
    else if (groups.escaped) parent.append(groups.escaped);
    else Object.assign(add(parent, "a", "", groups.label || groups.url),
                       {href: groups.url, title: groups.url, target: "_blank", rel: "noreferrer"});
  }
  parent.append(text.slice(at));
}

const FENCE = /^ *(`{3,}|~{3,})[^`]*$/, HEADING = /^(#{1,6}) +(.*)/, RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const BULLET = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/, QUOTE = /^ {0,3}> ?/, DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;

function addMarkdown(parent, text, depth = 0) {
  if (depth > 16) return add(parent, "p", "", text);
  const lines = text.split("\n");
  let at = 0;
  const takeWhile = goesOn => {
    const first = at;
    while (at < lines.length && goesOn(lines[at])) ++at;
    return lines.slice(first, at);
  };
  const indentOf = line => line.search(/\S|$/);
  const beginsTable = () => lines[at].includes("|") && DIVIDER.test(lines[at + 1] ?? "");
  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) {
      ++at;
    } else if (found = line.match(FENCE)) {
      ++at;
      const code = takeWhile(next => !(next.trim().startsWith(found[1]) && /^[`~]+$/.test(next.trim())))
        .map(next => next.slice(Math.min(indentOf(line), indentOf(next)))).join("\n");
      ++at;
      const figure = add(parent, "figure");
      add(add(figure, "pre"), "code", "", code);
      addCopyButton(figure, () => code);
    } else if (found = line.match(HEADING)) {
      addInline(add(parent, "h" + Math.min(found[1].length + 1, 6)), found[2]);
      ++at;
    } else if (RULE.test(line)) {
      add(parent, "hr");
      ++at;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile(next => QUOTE.test(next)).map(next => next.replace(QUOTE, ""));
      addMarkdown(add(parent, "blockquote"), quoted.join("\n"), depth + 1);
    } else if (found = line.match(BULLET)) {
      const tag = found[2] ? "ol" : "ul", isOpen = parent.lastChild?.localName === tag;
      const item = add(isOpen ? parent.lastChild : add(parent, tag), "li");
      if (found[2]) item.value = Number(found[2]);
      ++at;
      const inner = takeWhile(next => !next.trim() || indentOf(next) > found[1].length)
        .map(next => next.slice(Math.min(found[0].length, indentOf(next))));
      addMarkdown(item, [line.slice(found[0].length), ...inner].join("\n"), depth + 1);
    } else if (beginsTable()) {
      const table = add(parent, "table");
      takeWhile(next => next.includes("|")).forEach((row, place) => {
        if (place === 1) return;
        const cells = add(table, "tr");
        for (const cell of row.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/))
          addInline(add(cells, place ? "td" : "th"), cell.trim());
      });
    } else {
      ++at;
      const more = takeWhile(next => next.trim() && !beginsTable() &&
                                     ![FENCE, HEADING, RULE, BULLET, QUOTE].some(start => start.test(next)));
      addInline(add(parent, "p"), [line, ...more].join("\n"));
    }
  }
}
