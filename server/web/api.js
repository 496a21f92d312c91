// Calls the daemon, and writes the equivalent curl commands for the user to copy.

// The token is kept in sessionStorage, so it is forgotten when the tab closes. It is never put in a URL.
const token = () => sessionStorage.getItem("token") || "";

// The URL is relative, so that the page also works where a proxy serves it under a prefix.
function address(segments, query = {}) {
  const parameters = new URLSearchParams(query).toString();
  return segments.map(encodeURIComponent).join("/") + (parameters && `?${parameters}`);
}

class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

async function request(path, options = {}) {
  // fetch throws on some other characters in a header, which would look as if the daemon were down.
  if (/[^ -~]/.test(token())) throw new Refusal(401, "A token is printable ASCII.");
  // A browser resolves the path segments . and .. even when they are percent-encoded, and would ask for another path.
  if (/\/\.\.?(\/|$)/.test(path.split("?")[0]))
    throw new Refusal(0, "A browser cannot ask for the name . or .., so use the Python client, or curl --path-as-is.");
  const headers = token() ? { Authorization: `Bearer ${token()}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Refusal(0, "The daemon does not answer. Check that it is running, then reload.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Refusal(response.status, detail || `The daemon answered ${response.status}.`);
}

const getJson = async (segments, query) => (await request(address(segments, query))).json();

const shellWord = (text) => (/^[\w./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

function curlLine(path, ...options) {
  const authorization = token() ? ['-H "Authorization: Bearer $TOKEN"'] : [];
  return ["curl", ...authorization, ...options, shellWord(new URL(path, location.href).href)].join(" ");
}

async function download(path, fileName) {
  const link = html("a", { href: URL.createObjectURL(await (await request(path)).blob()), download: fileName });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// Reads only the JSON header of a safetensors reply, and cancels the download of the tensors after it.
async function readHeader(response) {
  const reader = response.body.getReader();
  let received = new Blob();
  const readUpTo = async (size) => {
    while (received.size < size) {
      const { value, done } = await reader.read();
      if (done) throw new Refusal(0, "The reply was cut off. Try again.");
      received = new Blob([received, value]);
    }
    return received.slice(0, size);
  };
  const length = new DataView(await (await readUpTo(8)).arrayBuffer()).getUint32(0, true);
  const text = await (await readUpTo(8 + length)).slice(8).text();
  await reader.cancel();
  return JSON.parse(text);
}
