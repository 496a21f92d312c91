// The view of one session: its calibrators, its weights ranked by error, and their exports.

const CALIBRATOR_EXPORTS = [
  ["ONNX Runtime", { to: "onnxruntime" }, "ranges.json"],
  ["TensorRT", { to: "tensorrt" }, "calibration.cache"],
  ["pytorch-quantization", { to: "pytorch_quantization" }, "amax.safetensors"],
  ["State file", { to: "state" }, "state.safetensors"],
];

const WEIGHT_EXPORTS = [
  ["Checkpoint", { to: "compressed-tensors" }, "model.safetensors"],
  ["Its config", { to: "compressed-tensors", file: "config" }, "quantization_config.json"],
];

const EXCLUDE_NODES =
  "The file's left_out lists the tensors without a range. Give quantize_static the nodes that read or write them, as nodes_to_exclude.";

// Each name is escaped, so that one with * or [ in it matches only itself.
const globsFor = (names) => JSON.stringify([...names].map((name) => name.replace(/[*?[\\]/g, "\\$&")));

function exportCard(session, exports, leftOut) {
  const outcome = html("div");
  const buttons = exports.map(([label, query, fileName]) => {
    const click = () => {
      const excludes = leftOut.size > 0 && query.to !== "compressed-tensors";
      const path = address(["sessions", session, "export"], excludes ? { ...query, exclude: globsFor(leftOut) } : query);
      const notes = excludes && query.to === "onnxruntime" ? [muted(EXCLUDE_NODES)] : [];
      download(path, fileName).then(
        () => outcome.replaceChildren(command(curlLine(path, "-o", fileName)), ...notes),
        (error) => outcome.replaceChildren(problem(error.message)),
      );
    };
    return html("button", { click }, label);
  });
  outcome.append(muted("Each file loads unchanged in the tool that it is for."));
  return card("", html("div", { class: "row" }, html("h2", {}, "Export"), buttons), outcome);
}

// Unticking a calibrator adds its name to `leftOut`.
function exportBox(name, leftOut) {
  const change = ({ target }) => (target.checked ? leftOut.delete(name) : leftOut.add(name));
  const box = html("input", { type: "checkbox", "aria-label": `Export ${name}`, change });
  box.checked = !leftOut.has(name);
  return box;
}

function sqnrControls() {
  const worstFirst = html("input", { type: "checkbox" });
  const limit = html("input", { type: "number", step: "any", placeholder: "SQNR below, dB", "aria-label": "SQNR below" });
  const sqnrOf = ([, { sqnr_db }]) => sqnr_db ?? Number.MAX_VALUE;
  const arrange = (pairs) => {
    const kept = pairs.filter((pair) => limit.value === "" || sqnrOf(pair) < Number(limit.value));
    return worstFirst.checked ? kept.sort((a, b) => sqnrOf(a) - sqnrOf(b)) : kept;
  };
  return { controls: [html("label", {}, worstFirst, " Lowest SQNR first"), limit], arrange };
}

function calibratorsCard(session, calibrators, leftOut) {
  const amaxOf = ({ amax }) => (amax === null ? null : largest(flattened(amax)));
  const widest = largest(calibrators.map(([, calibrator]) => amaxOf(calibrator)));
  const hasSqnr = calibrators.some(([, calibrator]) => hasEstimate(calibrator));
  const lossHeadings = hasSqnr ? ["SQNR", minor("Zeroed")] : [];
  const headings = ["Name", minor("Method"), minor("Scheme"), minor("Batches"), "amax", minor(""), ...lossHeadings, "Export"];
  const cellsOf = ([name, item]) => [
    html("a", { href: `#/${address(["sessions", session, "calibrators", name])}` }, name),
    item.method,
    schemeText(item),
    whole(item.batches),
    decimal(amaxOf(item)),
    bar(amaxOf(item) / widest),
    ...(hasSqnr ? [sqnrText(item), zeroedText(item)] : []),
    exportBox(name, leftOut),
  ];
  const section = longTable("Calibrators", headings, calibrators, cellsOf, hasSqnr ? sqnrControls() : {});
  if (hasSqnr)
    section.append(muted("A mask or a huge outlier can have a high SQNR while every other value is lost. Zeroed shows that."));
  return section;
}

function weightCards({ weights, original_bytes, stored_bytes, compression_ratio }) {
  // The error in a layer's output is what harms a model, so it comes first wherever a calibrator has shown it.
  const outputSqnrOf = ({ report }) => report?.output_sqnr_db ?? null;
  const sqnrOf = (weight) => outputSqnrOf(weight) ?? weight.report?.sqnr_db ?? null;
  // Converts SQNR to the root mean square of the error, divided by the root mean square of the signal.
  const errorOf = (weight) => (sqnrOf(weight) === null ? 0 : 10 ** (-sqnrOf(weight) / 20));
  const ranked = Object.entries(weights).sort(([, a], [, b]) => errorOf(b) - errorOf(a));
  const worst = errorOf(ranked[0][1]);
  const sizes = facts([
    ["Sent", byteSize(original_bytes)],
    ["Stored", byteSize(stored_bytes)],
    ["Smaller by", `${compression_ratio.toFixed(2)}×`],
  ]);
  const headings = ["Name", minor("Shape"), minor("Scheme"), minor("SQNR"), "Error", ""];
  const ranking = longTable("Weights, by error", headings, ranked, ([name, weight]) => [
    name,
    weight.shape.join(" × "),
    weight.kept ? `kept as ${weight.original_dtype}` : schemeText(weight),
    weight.kept ? "exact" : decibels(sqnrOf(weight)) + (outputSqnrOf(weight) === null ? "" : " in the output"),
    percent(errorOf(weight)),
    bar(errorOf(weight) / worst),
  ]);
  return [card("", sizes), ranking];
}

function startCard(title, session) {
  return card(
    title,
    muted("Send a batch of activations, and its range appears here:"),
    command(curlLine(address(["calibrate"], { session, method: "percentile" }), "-d '[0.5, -1.25, 2.0]'")),
    muted("Or store a checkpoint, and see which layers lose most:"),
    command(curlLine(address(["sessions", session, "weights"]), "-T model.safetensors")),
    muted("Or drop a tensor on this page to ", html("a", { href: "#/compare" }, "compare schemes"), "."),
  );
}

async function sessionView(session) {
  const [about, calibration, store] = await Promise.all(
    [[], ["calibrators"], ["weights"]].map((part) => getJson(["sessions", session, ...part])),
  );
  const calibrators = Object.entries(calibration.calibrators);
  const hasWeights = Object.keys(store.weights).length > 0;
  const when = (time) => new Date(time).toLocaleString();
  const expiry = about.expires_at ? `expires ${when(about.expires_at)}` : "never expires";
  const exports = [...(calibrators.length > 0 ? CALIBRATOR_EXPORTS : []), ...(hasWeights ? WEIGHT_EXPORTS : [])];
  const leftOut = new Set();
  return [
    html("div", {}, html("h1", {}, session), muted(`Made ${when(about.created_at)} · ${expiry}`)),
    exports.length > 0 ? exportCard(session, exports, leftOut) : startCard("This session is empty", session),
    calibrators.length > 0 && calibratorsCard(session, calibrators, leftOut),
    ...(hasWeights ? weightCards(store) : []),
  ];
}
