// The view of the solves that the daemon is running, which renews itself for as long as it is shown.

function callsCard(calls) {
  if (calls.length === 0) return card("", muted("Nothing is being solved. An upload with method=gptq appears here."));
  const rows = calls.map(({ id, session, name, stage, seconds, progress }) => [
    html("a", { href: `#/${address(["sessions", session])}` }, session),
    `${stage} ${name}`,
    id,
    `${whole(Math.round(seconds))} s`,
    `${Math.floor(100 * progress)}%`,
    bar(progress),
  ]);
  return card("", table(["Session", "Work", minor("Request"), minor("For"), "Done", ""], rows));
}

async function callsView() {
  const latestCard = async () => callsCard((await getJson(["calls"])).calls);
  const holder = html("div", {}, await latestCard());
  async function renew() {
    if (!holder.isConnected) return;
    holder.replaceChildren(await latestCard().catch((error) => card("", problem(error.message))));
    setTimeout(renew, 1000);
  }
  setTimeout(renew, 1000);
  return [html("h1", {}, "Running calls"), holder];
}
