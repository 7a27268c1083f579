"use strict";
const PAGE_SIZE = 50;
const getElement = (id) => document.getElementById(id);
// An item is [language, prompt, solutions, label, isFlipped, outcomes]; a run is [name, scoreUnit].
const { runs, languages, items } = JSON.parse(getElement("data").textContent);
const languageLabels = new Map(languages.map(
  ([code, name]) => [code, name === code ? code : `${name} (${code})`]));
const getChoiceLetter = (choiceIndex) => String.fromCharCode(65 + choiceIndex);
const normalizeText = (text) => text.normalize("NFKC").toLowerCase();
// Tabs and line breaks are layout; every other control character is shown as an escape.
const escapeControls = (text) => text.replace(/(?![\t\n]|\r\n)\p{Cc}/gu,
  (character) => `\\x${character.charCodeAt(0).toString(16).padStart(2, "0")}`);
let searchIndex, matches, renderedCount;

// Strings become text nodes, so an item's text is never parsed as markup.
function createDiv(className, ...children) {
  const element = document.createElement("div");
  element.className = className;
  if (className.includes("text")) element.dir = "auto";
  element.append(...children.map((child) => typeof child === "string" ? escapeControls(child) : child));
  return element;
}

function createItemCard([language, prompt, solutions, label, isFlipped, outcomes]) {
  const isUnlabelled = solutions.length === 1;
  const solutionElements = solutions.map((text, index) => isUnlabelled
    ? createDiv("passage text", text)
    : createDiv("solution",
      createDiv("correct", getChoiceLetter(index) + (index === label ? " ✓" : "")),
      createDiv("text", text)));
  const outcomeElements = outcomes.flatMap((outcome, runIndex) => {
    if (!outcome) return [];
    const [prediction, detail] = outcome;
    const [runName, scoreUnit] = runs[runIndex];
    if (isUnlabelled) return [createDiv("", runName), createDiv("detail", detail)];
    const isCorrect = prediction === label;
    const answer = prediction === null
      ? "no answer" : `${getChoiceLetter(prediction)}, ${isCorrect ? "right" : "wrong"}`;
    return [
      createDiv(isCorrect ? "correct" : "incorrect", `${runName}: ${answer}`),
      createDiv("detail text", scoreUnit ? `${scoreUnit}: ${detail}` : detail),
    ];
  });
  return createDiv(isFlipped ? "item flip" : "item",
    createDiv("language", languageLabels.get(language)),
    createDiv("", createDiv("prompt text", prompt), ...solutionElements),
    createDiv("outcomes", ...outcomeElements));
}

function renderNextPage() {
  const pageItems = matches.slice(renderedCount, (renderedCount += PAGE_SIZE));
  getElement("list").append(...pageItems.map(createItemCard));
  getElement("more").hidden = renderedCount >= matches.length;
}

function filterItems() {
  const terms = normalizeText(getElement("search").value).split(/\s+/).filter(Boolean);
  const onlyFlipped = getElement("flips").checked;
  if (terms.length) {
    searchIndex ??= items.map(([language, prompt, solutions]) =>
      normalizeText([languageLabels.get(language), prompt, ...solutions].join("\n")));
  }
  matches = items.filter(([, , , , isFlipped], index) =>
    (isFlipped || !onlyFlipped) && terms.every((term) => searchIndex[index].includes(term)));
  getElement("count").textContent = `${matches.length} of ${items.length} items`;
  getElement("list").replaceChildren();
  renderedCount = 0;
  renderNextPage();
}

getElement("search").addEventListener("input", filterItems);
getElement("flips").addEventListener("change", filterItems);
getElement("more").addEventListener("click", renderNextPage);
filterItems();
