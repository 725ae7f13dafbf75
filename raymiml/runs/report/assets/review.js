(() => {
  const part = (name) => document.getElementById(`review-${name}`);
  const { key, fileName, header, lines, aims } = JSON.parse(part("data").textContent);
  const review = document.getElementById("review");
  const list = review.querySelector(".suspects");
  const body = list.querySelector("tbody");
  const rows = [...body.rows];
  // All local files may share one storage, so the key names both the audit and its page.
  const storageKey = `raymiml review ${key} ${location.pathname}`;
  // Per row: 1 for truly present, 0 for absent, and null for not checked.
  let marks = rows.map(() => null);
  const changes = [];
  // The numbers of the rows that the chosen aim shows, and that of the row that a key answers.
  let shown = [];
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
    rows.forEach((row, n) => {
      for (const button of row.querySelector(".answer").children) button.ariaPressed = marks[n] === Number(button.value);
      row.ariaCurrent = n === current ? "true" : null;
    });
    const givenOf = (n) => rows[n].querySelector(".answer").dataset.given;
    const count = (isCounted) => shown.filter(isCounted).length;
    const nChecked = count((n) => marks[n] !== null);
    const found = givenOf(0) ? `${count((n) => marks[n] === 1 - givenOf(n))} found wrong` : `${count((n) => marks[n])} present`;
    Object.assign(review.querySelector("progress"), { max: shown.length, value: nChecked });
    part("count").textContent = `${nChecked} of ${shown.length} checked, ${found}`;
    part("undo").disabled = !changes.length;
    part("download").disabled = marks.every((mark) => mark === null);
  }

  function showAim(number) {
    shown = aims[number];
    body.replaceChildren(...shown.map((n) => rows[n]));
    current = shown.find((n) => marks[n] === null) ?? shown[0];
    for (const choice of review.querySelectorAll("[name=aim]")) choice.checked = Number(choice.value) === number;
    list.scrollTop = 0;
    draw();
  }

  // What is heard, what is marked and what a key answers are always one row.
  function select(n) {
    current = n;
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

  function neighbour(n, step) {
    return shown[shown.indexOf(n) + step] ?? n;
  }

  function playOrPause() {
    const sound = rows[current].querySelector("audio");
    if (sound?.paused && (sound.ended || !sound.currentTime)) sound.currentTime = Number(sound.dataset.start);
    // An answer may pause the sound before it has begun, which rejects the promise.
    if (sound?.paused) sound.play().catch(() => {});
    else sound?.pause();
  }

  function followSound(sound) {
    sound.parentNode.style.setProperty("--played", sound.currentTime / sound.duration || 0);
    if (!sound.paused) requestAnimationFrame(() => followSound(sound));
  }

  function setMark(n, mark) {
    changes.push([n, marks[n]]);
    marks[n] = mark;
    save();
  }

  function answerAndAdvance(mark) {
    setMark(current, mark);
    moveTo(neighbour(current, 1));
  }

  function undo() {
    if (!changes.length) return;
    const [n, mark] = changes.pop();
    marks[n] = mark;
    save();
    if (!shown.includes(n)) showAim(aims.findIndex((own) => own.includes(n)));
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
    ["j", () => moveTo(neighbour(current, 1))],
    ["k", () => moveTo(neighbour(current, -1))],
    ["p", playOrPause],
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
  list.addEventListener("click", ({ target, detail }) => {
    const n = rows.indexOf(target.closest("tr"));
    if (n < 0) return;
    const button = target.closest("button");
    // The second click of a double click would clear what the first has set.
    if (button && detail < 2) setMark(n, marks[n] === Number(button.value) ? null : Number(button.value));
    if (target.matches(".picture img")) target.classList.toggle("large");
    select(button && marks[n] !== null ? neighbour(n, 1) : n);
  });
  // A player's controls send no click, and its events do not bubble.
  rows.forEach((row, n) => {
    row.addEventListener("focusin", () => select(n));
    row.addEventListener("play", ({ target }) => target.paused || (moveTo(n), followSound(target)), { capture: true });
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

  for (const choice of review.querySelectorAll("[name=aim]")) {
    choice.addEventListener("change", () => showAim(Number(choice.value)));
  }
  for (const copy of review.querySelectorAll("[data-same]")) {
    const first = document.getElementById(copy.dataset.same);
    if (first.matches("blockquote")) copy.textContent = first.textContent;
    else copy.src = first.src;
  }

  load();
  // After a reload, the aim that has the most answers goes on.
  const nAnswers = aims.map((own) => own.filter((n) => marks[n] !== null).length);
  showAim(nAnswers.indexOf(Math.max(...nAnswers)));
  if (current !== shown[0]) addEventListener("load", () => moveTo(current));
})();
