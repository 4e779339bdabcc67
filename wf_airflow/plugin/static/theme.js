// Follows Airflow's theme, which is a class on the page around this one, and borrows its font.
(() => {
  const outer = window.frameElement?.ownerDocument;
  const follow = () => {
    const isDark = outer
      ? outer.documentElement.classList.contains("dark")
      : matchMedia("(prefers-color-scheme: dark)").matches;
    document.documentElement.classList.toggle("dark", isDark);
  };
  follow();
  if (outer) {
    new MutationObserver(follow).observe(outer.documentElement, { attributeFilter: ["class"] });
    const { fontFamily } = getComputedStyle(outer.body);
    document.documentElement.style.setProperty("--font", fontFamily);
  }
})();
