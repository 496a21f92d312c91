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

function exportCard(session, exports) {
  const outcome = html("div");
  const buttons = exports.map(([label, query, fileName]) => {
    const path = address(["sessions", session, "export"], query);
    const click = () =>
      download(path, fileName).then(
        () => outcome.replaceChildren(command(curlLine(path, "-o", fileName))),
        (error) => outcome.replaceChildren(problem(error.message)),
      );
    return html("button", { click }, label);
  });
  outcome.append(muted("Each file loads unchanged in the tool that it is for."));
  return card("", html("div", { class: "row" }, html("h2", {}, "Export"), buttons), outcome);
}

function calibratorsCard(session, calibrators) {
  const amaxOf = ({ amax }) => (amax === null ? null : largest(flattened(amax)));
  const widest = largest(calibrators.map(([, calibrator]) => amaxOf(calibrator)));
  const headings = ["Name", minor("Method"), minor("Scheme"), minor("Batches"), "amax", ""];
  return longTable("Calibrators", headings, calibrators, ([name, item]) => [
    html("a", { href: `#/${address(["sessions", session, "calibrators", name])}` }, name),
    item.method,
    schemeText(item),
    whole(item.batches),
    decimal(amaxOf(item)),
    bar(amaxOf(item) / widest),
  ]);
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
  return [
    html("div", {}, html("h1", {}, session), muted(`Made ${when(about.created_at)} · ${expiry}`)),
    exports.length > 0 ? exportCard(session, exports) : startCard("This session is empty", session),
    calibrators.length > 0 && calibratorsCard(session, calibrators),
    ...(hasWeights ? weightCards(store) : []),
  ];
}
