function reveal() {
  const target = document.getElementById(location.hash.slice(1));
  if (!target) return;
  const folded = target.closest("details") ?? target.querySelector("details");
  if (folded) folded.open = true;
  target.scrollIntoView({ block: target.matches("article") ? "center" : "start" });
}
addEventListener("hashchange", reveal);
addEventListener("load", reveal);

document.getElementById("filter")?.addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  for (const part of document.querySelectorAll("[data-name]")) {
    part.hidden = !part.dataset.name.toLowerCase().includes(wanted);
  }
});
