// The frame of the page: the list of sessions, the token and the theme. The part of the URL after # chooses the view.

const byId = (id) => document.getElementById(id);

async function homeView() {
  const { sessions } = await getJson(["sessions"], { limit: 1 });
  if (sessions.length > 0) return sessionView(sessions[0].session);
  return [html("h1", {}, "Nothing calibrated yet"), startCard("Start with one of these", "demo")];
}

async function chooseView() {
  const [kind, session, , name] = location.hash.slice(2).split("/").map(decodeURIComponent);
  if (kind === "compare") return compareView();
  if (kind === "calls") return callsView();
  if (kind !== "sessions" || !session) return homeView();
  return name ? calibratorView(session, name) : sessionView(session);
}

function refusalView(error) {
  if (error.status !== 401) return [html("h1", {}, "This cannot be shown"), card("", problem(error.message))];
  const advice = token() ? "That token was not accepted. Enter another above." : "Enter it in the field above.";
  return [html("h1", {}, "This daemon needs a token"), card("", muted(advice))];
}

function markCurrentLink() {
  for (const link of document.querySelectorAll("nav a")) {
    if (`${location.hash}/`.startsWith(`${link.getAttribute("href")}/`)) link.setAttribute("aria-current", "page");
    else link.removeAttribute("aria-current");
  }
}

let latestView = 0;

async function showView() {
  const ticket = ++latestView;
  markCurrentLink();
  const parts = await chooseView().catch(refusalView);
  // If the user has opened another view while this one loaded, this one is dropped.
  if (ticket === latestView) byId("view").replaceChildren(...parts.filter(Boolean));
}

function sessionLink({ session, calibrator_count, weight_count, stored_bytes }) {
  const contents = [
    calibrator_count > 0 && counted(calibrator_count, "calibrator"),
    weight_count > 0 && counted(weight_count, "weight"),
  ];
  const counts = contents.filter(Boolean).join(", ") || "empty";
  const summary = html("small", { class: "muted" }, `${counts}, ${byteSize(stored_bytes)}`);
  return html("a", { href: `#/${address(["sessions", session])}` }, session, summary);
}

async function sessionLinks(after) {
  const { sessions, next } = await getJson(["sessions"], after ? { after } : {});
  async function showMore() {
    const links = await sessionLinks(next).catch((error) => [problem(error.message)]);
    more.replaceWith(...links);
    // The removed button had the keyboard's focus, so the focus moves to the first new link.
    links[0]?.focus();
  }
  const more = next && html("button", { click: showMore }, "More");
  return [...sessions.map(sessionLink), more].filter(Boolean);
}

async function showFrame() {
  try {
    const [{ version, kernels, store }, links] = await Promise.all([getJson(["info"]), sessionLinks()]);
    byId("about").textContent = `${version} · ${kernels} kernels · ${store}`;
    byId("sessions").replaceChildren(...(links.length > 0 ? links : [muted("None yet")]));
    markCurrentLink();
  } catch {
    // The main view's request fails in the same way and shows the reason, so none is given here.
    byId("sessions").replaceChildren(muted("Not available"));
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = theme === "dark" ? "Light" : "Dark";
}

setTheme(localStorage.getItem("theme") || (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));
byId("theme").addEventListener("click", () => {
  setTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  localStorage.setItem("theme", document.documentElement.dataset.theme);
});

byId("token").value = token();
byId("token-form").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  showFrame();
  showView();
});

for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop" && event.dataTransfer.files[0]) compare(event.dataTransfer.files[0]);
  });
}

addEventListener("hashchange", () => showView().then(() => byId("view").focus({ preventScroll: true })));
showFrame();
showView();
