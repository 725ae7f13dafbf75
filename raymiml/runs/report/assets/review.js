(() => {
  const part = (name) => document.getElementById(`review-${name}`);
  const { key, fileName, header, lines } = JSON.parse(part("data").textContent);
  const review = document.getElementById("review");
  const list = review.querySelector(".suspects");
  const rows = [...list.querySelector("tbody").rows];
  // All local files may share one storage, so the key names both the audit and its page.
  const storageKey = `raymiml review ${key} ${location.pathname}`;
  // Per row: 1 for truly present, 0 for absent, and null for not checked.
  let marks = rows.map(() => null);
  const changes = [];
  let current = 0;
  let isAtRisk = false;

  function load() {
    try {
      const stored = JSON.parse(localStorage.getItem(storageKey)) ?? [];
      marks = rows.map((_, n) => ([0, 1].includes(stored[n]) ? stored[n] : null));
    } catch {
      part("unsaved").hidden = false;
    }
  }

  function save() {
    try {
      localStorage.setItem(storageKey, JSON.stringify(marks));
    } catch {
      part("unsaved").hidden = false;
      isAtRisk = true;
    }
  }

  function draw() {
    let nWrong = 0;
    rows.forEach((row, n) => {
      const answer = row.querySelector(".answer");
      for (const button of answer.children) button.ariaPressed = marks[n] === Number(button.value);
      row.ariaCurrent = n === current ? "true" : null;
      nWrong += marks[n] === 1 - answer.dataset.given;
    });
    const nChecked = marks.filter((mark) => mark !== null).length;
    review.querySelector("progress").value = nChecked;
    part("count").textContent = `${nChecked} of ${rows.length} checked, ${nWrong} found wrong`;
    part("undo").disabled = !changes.length;
    part("download").disabled = !nChecked;
  }

  // What is heard, what is marked and what a key answers are always one row.
  function select(n) {
    current = Math.max(0, Math.min(rows.length - 1, n));
    for (const sound of list.querySelectorAll("audio")) {
      if (!rows[current].contains(sound)) sound.pause();
    }
    if (!rows[current].contains(document.activeElement)) rows[current].focus({ preventScroll: true });
    draw();
  }

  function moveTo(n) {
    select(n);
    rows[current].scrollIntoView({ block: "nearest" });
  }

  function setMark(n, mark) {
    changes.push([n, marks[n]]);
    marks[n] = mark;
    save();
  }

  function answerAndAdvance(mark) {
    setMark(current, mark);
    moveTo(current + 1);
  }

  function undo() {
    if (!changes.length) return;
    const [n, mark] = changes.pop();
    marks[n] = mark;
    save();
    moveTo(n);
  }

  function download() {
    const checked = marks.map((mark, n) => (mark === null ? "" : lines[n][mark]));
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([header, ...checked], { type: "text/csv" }));
    link.download = fileName;
    link.click();
    isAtRisk = false;
    part("next").open = true;
    part("next").scrollIntoView({ block: "nearest" });
  }

  const actions = new Map([
    ["y", () => answerAndAdvance(1)],
    ["1", () => answerAndAdvance(1)],
    ["n", () => answerAndAdvance(0)],
    ["0", () => answerAndAdvance(0)],
    ["j", () => moveTo(current + 1)],
    ["k", () => moveTo(current - 1)],
    ["u", undo],
  ]);

  function isInView(row) {
    const [own, frame] = [row, list].map((element) => element.getBoundingClientRect());
    const shown = Math.min(own.bottom, frame.bottom, innerHeight) - Math.max(own.top, frame.top, 0);
    return shown >= Math.min(own.height / 2, 60);
  }

  document.addEventListener("keydown", (event) => {
    const name = event.key.toLowerCase();
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input[type=search]")) return;
    if (!actions.has(name) || (event.repeat && !"jk".includes(name))) return;
    event.preventDefault();
    // Nobody answers for a sample that they cannot see.
    if ("y1n0".includes(name) && !isInView(rows[current])) moveTo(current);
    else actions.get(name)();
  });
  list.addEventListener("click", ({ target }) => {
    const n = rows.indexOf(target.closest("tr"));
    if (n < 0) return;
    const button = target.closest("button");
    if (button) setMark(n, marks[n] === Number(button.value) ? null : Number(button.value));
    if (target.matches("img")) target.classList.toggle("large");
    select(button && marks[n] !== null ? n + 1 : n);
  });
  // A player's controls send no click, and its events do not bubble.
  rows.forEach((row, n) => {
    row.addEventListener("focusin", () => select(n));
    row.addEventListener("play", () => moveTo(n), { capture: true });
  });
  // Chromium lets no key out of a control that was clicked, so the focus goes to its player.
  for (const type of ["play", "pause", "seeked", "volumechange"]) {
    const refocus = ({ target }) => target === document.activeElement && (target.blur(), target.focus());
    list.addEventListener(type, refocus, { capture: true });
  }
  part("undo").addEventListener("click", undo);
  part("download").addEventListener("click", download);
  addEventListener("beforeunload", (event) => isAtRisk && event.preventDefault());
  // The same page in a second tab must not write older answers over these.
  addEventListener("storage", (event) => event.key === storageKey && (load(), draw()));

  load();
  current = Math.max(0, marks.indexOf(null));
  draw();
  if (current) addEventListener("load", () => moveTo(current));
})();
