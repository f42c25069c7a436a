// Everything from the evidence reaches the page as text, never as markup.
"use strict";
const byId = (id) => document.getElementById(id);
const { rows, words, about } = JSON.parse(byId("data").textContent);
rows.pop();
const [AT, ID, KIND, SERVER, TOOL, OUTCOME, WHY, STATUS, FINDING, LEVEL] = Array(10).keys();
const PAGE = 100, MOST_BARS = 90, MOST_TOTALS = 8;
const STEPS = [[1, "second"], [10, "10 seconds"], [60, "minute"], [600, "10 minutes"], [3600, "hour"],
  [21600, "6 hours"], [86400, "day"], [604800, "week"], [2592000, "30 days"], [31536000, "365 days"]];
const SELECTS = [["server", SERVER], ["outcome", OUTCOME], ["status", STATUS]];
const COLOURS = new Map([["succeeded", "good"], ["confirmed", "good"], ["failed", "failed"],
  ["mismatch", "failed"], ["unknown", "unknown"], ["unconfirmed", "unknown"]]);
const CALM = ["pruned", "left-out", "control-changes"];
const MEANINGS = {
  verified: "Every check of this evidence held.",
  invalid: "Some of this evidence fails a check, and may have been altered or damaged.",
  incomplete: "No check failed, but part of the evidence is absent.",
  "current-trust-failed": "Some of this evidence was signed by a key that has since been revoked or retired.",
};
const LEVELS = { "issuer-asserted": "The gateway alone (issuer-asserted)",
  corroborated: "Also an independent observer (corroborated)", none: "Nobody: no valid evidence is here" };
const ITEMS = {
  "envelope-signatures": "The signatures were made by keys that were trusted at the time",
  "current-trust": "Those keys are still trusted",
  "trusted-time": "An independent authority vouches for the times",
  "object-rules": "Each signed message is well formed",
  "decision-basis-recorded": "Each decision says what it rested on",
  bindings: "Each decision and outcome belongs to exactly its call",
  "release-within-authority": "The call was sent while its permission was valid",
  "causal-completeness": "No step is missing or out of order",
  "prerelease-obligations-discharge-recorded": "Each condition for sending, such as an approval, is recorded as met",
  "prerelease-obligations-proofs-verified": "The proof of each such condition is validly signed",
  "prerelease-obligations-met": "Those proofs are true",
  "post-release-obligations-met": "Conditions that apply after sending were met",
  "record-rules": "The record keeps the standard's rules for a gateway",
  "record-matches-bundle": "The readable record agrees with the signed evidence",
  "chain-body-digest": "The chain covers the content of a call whose result is in quarantine",
  "recorded-times-true": "The gateway's clock was right",
  "effects-occurred": "The servers did what they reported",
  "deployment-assessed": "This installation has been assessed against the standard",
  "statements-true": "The signers told the truth",
};
const BECAUSE = { "no-release-recorded": "as nothing was sent", "proof-not-ecl-object": "as the proof is not in the evidence",
  "issuer-not-named": "as the decision names nobody to give it" };
let matching = [], page = 0, period = null;

const number = (n) => n.toLocaleString("en");
const counted = (n, one, many = `${one}s`) => `${number(n)} ${n === 1 ? one : many}`;
const time = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 19).replace("T", " ");
const isCall = (row) => words[row[KIND]] === "call";
const subject = (row) => [words[row[SERVER]], words[row[TOOL]]].filter(Boolean).join(" / ");

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function count(list, keyOf) {
  const counts = new Map();
  for (const row of list) {
    const key = keyOf(row);
    counts.set(key, (counts.get(key) ?? 0) + 1);
  }
  return [...counts].sort((a, b) => b[1] - a[1]);
}

function drawScope(id, counts, phrase = (text) => text) {
  for (const [entry, n] of Object.entries(counts)) {
    const [item, reason] = entry.split(/ \(|\)/);
    const share = n < about.examined ? `, for ${number(n)} of ${counted(about.examined, "call")}` : "";
    const line = add(byId(id), "li", `${phrase(ITEMS[item] ?? item)}${share}${reason ? `, ${BECAUSE[reason] ?? reason}` : ""} `);
    add(line, "small", item);
  }
}

function drawAbout() {
  byId("meaning").textContent = MEANINGS[about.verdict];
  drawScope("established", about.established);
  drawScope("not-established", about.unchecked, (text) => `Whether ${text[0].toLowerCase()}${text.slice(1)}`);
  const calls = rows.filter(isCall).length;
  const outside = about.left_out ? `, and ${counted(about.left_out, "call")} that the filter left out` : "";
  byId("verdict").textContent = byId("verdict").className = about.verdict;
  const policy = about.trust_policy, chain = about.chain;
  const fields = [
    ["Gateway", `${about.gateway}, for the account ${about.agent}`],
    ["Checked", `${about.evaluation_time.slice(0, 19).replace("T", " ")} UTC. This page is not signed: run "ecl-sidecar verify" on its folder to check for yourself.`],
    ["Contents", `${counted(rows.length + about.left_out, "entry", "entries")}: ${counted(calls, "call")}, ${counted(rows.length - calls, "control change")}${outside}`],
    ["Chain", chain.intact ? `intact, with the head ${chain.head}` : "BROKEN"],
    ["Trust policy", `version ${policy.version}, ${policy.digest.value}`],
    ["Rules applied", about.profile && `ECL-1 1.0, ${about.profile}`],
    ["Notes", [...about.limits, ...about.notes].join("\n")],
  ];
  for (const [name, text] of fields.filter((field) => field[1])) {
    add(byId("about"), "dt", name);
    add(byId("about"), "dd", text);
  }
  for (const text of about.findings) add(byId("findings"), "li", text);
  for (const [id, column] of SELECTS) {
    byId(id).add(new Option("all", ""));
    for (const [word] of count(rows, (row) => row[column]).slice(0, 500)) {
      if (words[word]) byId(id).add(new Option(words[word], word));
    }
  }
}

function drawTimeline(calls) {
  const timeline = byId("timeline"), [left, right] = byId("axis").children;
  timeline.replaceChildren();
  left.textContent = right.textContent = byId("scale").textContent = "";
  if (!calls.length) return;
  const first = calls.reduce((least, row) => Math.min(least, row[AT]), Infinity);
  const last = calls.reduce((most, row) => Math.max(most, row[AT]), -Infinity);
  const [step, unit] = STEPS.find(([size]) => (last - first) / size < MOST_BARS) ?? STEPS.at(-1);
  const start = first - (first % step);
  const bars = Array.from({ length: Math.max(12, Math.floor((last - start) / step) + 1) },
    () => ({ good: 0, refused: 0, failed: 0, unknown: 0 }));
  for (const row of calls) {
    bars[Math.floor((row[AT] - start) / step)][COLOURS.get(words[row[OUTCOME]]) ?? "refused"]++;
  }
  const total = (bar) => Object.values(bar).reduce((a, b) => a + b);
  const tallest = Math.max(...bars.map(total));
  bars.forEach((bar, index) => {
    const button = add(timeline, "button"), from = start + index * step;
    button.title = `${time(from)}: ${number(total(bar))} calls`;
    button.onclick = () => { period = [from, from + step]; choose(); };
    for (const [colour, n] of Object.entries(bar)) {
      if (n) add(button, "i", "", colour).style.height = `${(100 * n) / tallest}%`;
    }
  });
  byId("scale").textContent = `calls per ${unit}, up to ${number(tallest)}`;
  left.textContent = time(start);
  right.textContent = time(start + bars.length * step);
}

function drawTotals(id, counts) {
  const rest = counts.slice(MOST_TOTALS);
  const shown = counts.slice(0, MOST_TOTALS);
  if (rest.length) shown.push([`${number(rest.length)} others`, rest.reduce((sum, [, n]) => sum + n, 0)]);
  shown.push(["All calls", counts.reduce((sum, [, n]) => sum + n, 0)]);
  byId(id).replaceChildren();
  for (const [name, n] of shown) {
    const line = add(byId(id), "tr");
    add(line, "td", name);
    add(line, "td", number(n));
  }
}

function drawRows() {
  const first = page * PAGE, shown = matching.slice(first, first + PAGE);
  byId("rows").replaceChildren();
  for (const row of shown) {
    const line = add(byId("rows"), "tr", "", isCall(row) ? "" : "control"), status = words[row[STATUS]];
    for (const text of [time(row[AT]), row[ID], subject(row)]) add(line, "td", text);
    add(line, "td", words[row[OUTCOME]], COLOURS.get(words[row[OUTCOME]]) ?? "");
    const reason = add(line, "td");
    words[row[WHY]].split(/`([^`]*)`/).forEach((part, index) => add(reason, index % 2 ? "code" : "span", part));
    const look = status === "verified" ? status : CALM.includes(status) ? "" : "wrong";
    add(line, "td", `${status === "control-changes" ? "in the chain" : status}\n${words[row[FINDING]]}`.trim(), look);
  }
  byId("count").textContent = shown.length
    ? `${number(first + 1)} to ${number(first + shown.length)} of ${number(matching.length)}, newest first` : "none";
  byId("newer").disabled = page === 0;
  byId("older").disabled = first + PAGE >= matching.length;
}

function choose() {
  const chosen = SELECTS.filter(([id]) => byId(id).value).map(([id, column]) => [column, Number(byId(id).value)]);
  const sought = byId("search").value.trim().toLowerCase();
  const found = words.map((word) => word.toLowerCase().includes(sought));
  matching = rows.filter((row) => chosen.every(([column, word]) => row[column] === word)
    && (!period || (row[AT] >= period[0] && row[AT] < period[1]))
    && (found[row[TOOL]] || found[row[WHY]] || found[row[FINDING]] || row[ID].startsWith(sought))).reverse();
  page = 0;
  const calls = matching.filter(isCall);
  byId("period").textContent = period ? `${time(period[0])} to ${time(period[1])}` : "";
  drawTimeline(calls);
  drawTotals("by-status", count(calls, (row) => words[row[STATUS]]));
  drawTotals("by-outcome", count(calls, (row) => words[row[OUTCOME]]));
  drawTotals("by-level", count(calls, (row) => LEVELS[words[row[LEVEL]]]));
  drawTotals("by-tool", count(calls, subject));
  drawRows();
}

byId("filters").oninput = choose;
byId("filters").onsubmit = (event) => event.preventDefault();
byId("clear").onclick = () => { byId("filters").reset(); period = null; choose(); };
byId("newer").onclick = () => { page--; drawRows(); };
byId("older").onclick = () => { page++; drawRows(); };
drawAbout();
choose();
