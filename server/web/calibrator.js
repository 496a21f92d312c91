// The view of one calibrator: its figures, and charts of its histogram, channel ranges or history.

const HISTOGRAM_METHODS = ["percentile", "entropy", "mse"];

function schemeText({ dtype, axis, block_size, symmetric }) {
  const blocks = Array.isArray(block_size) ? `tiles of ${block_size.join(" × ")}` : `blocks of ${block_size}`;
  const groups = block_size ? blocks : axis === null ? "per tensor" : `axis ${axis}`;
  return `${dtype}, ${groups}${symmetric ? "" : ", asymmetric"}`;
}

// The daemon gives a null SQNR both where nothing is lost and where it cannot tell. Only the first has a zeroed share.
const hasEstimate = ({ zeroed_share }) => typeof zeroed_share === "number";
const sqnrText = (calibrator) => (hasEstimate(calibrator) ? decibels(calibrator.sqnr_db) : "–");
const zeroedText = (calibrator) => (hasEstimate(calibrator) ? percent(calibrator.zeroed_share) : "–");

// Estimates the share of values beyond ±amax, assuming that the values in each bucket are spread evenly.
function clippedShare({ histogram: { low, high, counts }, count, observed_amax }, amax) {
  const clipped = counts.reduce((sum, inBucket, i) => {
    const near = Math.min(Math.abs(low[i]), Math.abs(high[i]));
    const far = Math.min(Math.max(Math.abs(low[i]), Math.abs(high[i])), observed_amax);
    if (far <= amax) return sum;
    return sum + inBucket * (near >= amax ? 1 : (far - amax) / (far - near));
  }, 0);
  return clipped / count;
}

async function histogramCard(path) {
  const calibrator = await getJson(path, { histogram: true });
  const isInteger = calibrator.dtype.includes("int");
  const methods = ["max", ...HISTOGRAM_METHODS].filter((method) => isInteger || method !== "entropy");
  const thresholds = await Promise.all(methods.map((method) => getJson(path, { method })));
  const rows = thresholds.map(({ method, percentile, amax, scale, ...loss }) => [
    html(
      "span",
      { class: `key ${method}` },
      method === "percentile" ? `percentile ${percentile}` : method,
      method === calibrator.method && " (in use)",
    ),
    decimal(amax),
    decimal(scale),
    percent(clippedShare(calibrator, amax)),
    sqnrText(loss),
    zeroedText(loss),
  ]);
  return card(
    "Values, and where each method cuts them",
    histogramChart(calibrator, thresholds),
    table(["Method", "Threshold", minor("Scale"), "Clipped", "SQNR", minor("Zeroed")], rows),
  );
}

async function rangeCard(path, calibrator) {
  if (calibrator.amax === null) return card("No values yet", muted("Send it a batch, then reload."));
  if (HISTOGRAM_METHODS.includes(calibrator.method)) return histogramCard(path);
  if (calibrator.method === "moments") {
    const sums = `${counted(calibrator.rows, "row")} of ${counted(calibrator.inputs, "input")}`;
    return card("Second moments", muted(`It has summed ${sums}. Name it as the calibrator of an upload with method=gptq.`));
  }
  if (Array.isArray(calibrator.min))
    return card("Range of each channel", channelChart(flattened(calibrator.min), flattened(calibrator.max)));
  return card("", muted("It keeps only its range. Calibrate with method=percentile to see a histogram here."));
}

async function calibratorView(session, name) {
  const path = ["sessions", session, "calibrators", name];
  const calibrator = await getJson(path);
  const extreme = (pick, values) => decimal(values === null ? null : pick(flattened(values)));
  const settings = [calibrator.method, schemeText(calibrator), calibrator.convention, calibrator.frozen && "frozen"];
  const amaxs = (calibrator.amaxs || []).map((batch) => largest(flattened(batch)));
  return [
    html(
      "div",
      {},
      html("a", { href: `#/${address(["sessions", session])}` }, session),
      html("h1", {}, name),
      muted(settings.filter(Boolean).join(" · ")),
    ),
    card(
      "",
      facts([
        ["Batches", whole(calibrator.batches)],
        ["Values", whole(calibrator.count)],
        ["Least", extreme(least, calibrator.min)],
        ["Greatest", extreme(largest, calibrator.max)],
        ["amax", extreme(largest, calibrator.amax)],
      ]),
    ),
    await rangeCard(path, calibrator),
    amaxs.length > 0 && card("Largest magnitude, batch by batch", historyChart(amaxs)),
    card(
      "Quantize with this range",
      command(curlLine(address(["quantize"], { session, name }), "-T x.npy -o codes.safetensors")),
    ),
  ];
}
