// The page reads without this script, which adds the filter, the zoom and the copy buttons.
function reveal() {
  const target = document.getElementById(location.hash.slice(1));
  if (target?.matches("details")) target.open = true;
}
addEventListener("hashchange", reveal);
reveal();

const filter = document.getElementById("filter");
filter.hidden = document.querySelectorAll("[data-name]").length < 6;
filter.addEventListener("input", () => {
  const wanted = filter.value.toLowerCase().split(/\s+/);
  for (const part of document.querySelectorAll("[data-name]")) {
    part.hidden = !wanted.every((word) => part.dataset.name.toLowerCase().includes(word));
  }
  for (const group of document.querySelectorAll(".group")) {
    group.hidden = !group.querySelector(".finding:not([hidden])");
    group.open ||= Boolean(filter.value);
  }
});

for (const picture of document.querySelectorAll(".wide")) {
  const zoom = () => picture.classList.toggle("zoomed");
  picture.style.cursor = "zoom-in";
  picture.addEventListener("click", zoom);
  picture.addEventListener("keydown", (event) => event.key === "Enter" && zoom());
}

// A page has thousands of commands, so each gets its button when it is first shown.
function addButtons(part) {
  for (const command of part.querySelectorAll(".command:not(:has(button))")) {
    if (command.closest("details") !== part) continue;
    const button = Object.assign(document.createElement("button"), { textContent: "Copy" });
    button.addEventListener("click", async () => {
      await navigator.clipboard.writeText(command.querySelector("code").textContent);
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy"), 1500);
    });
    command.append(button);
  }
}
if (navigator.clipboard) {
  document.querySelectorAll("details[open]").forEach(addButtons);
  document.addEventListener("toggle", (event) => addButtons(event.target), true);
}
