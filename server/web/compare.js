// The view that quantizes a dropped tensor under several schemes, and compares their errors. Nothing is stored.

// Each entry is [label, query parameters, the lowest rank of tensor that the scheme is tried on, and the bits of a
// scale if those are not 32].
const SCHEMES = [
  ["int8, per tensor", { dtype: "int8" }, 0],
  ["uint8, asymmetric", { dtype: "uint8" }, 0],
  ["int8, first axis", { dtype: "int8", axis: 0 }, 2],
  ["int8, last axis", { dtype: "int8", axis: -1 }, 2],
  ["float8 e4m3, per tensor", { dtype: "float8_e4m3fn" }, 0],
  ["int4, blocks of 128", { dtype: "int4", block_size: 128 }, 1],
  ["int4, blocks of 32", { dtype: "int4", block_size: 32 }, 1],
  ["float4, blocks of 32", { dtype: "float4_e2m1fn", block_size: 32 }, 1],
  ["float8 e4m3, tiles of 128 × 128", { dtype: "float8_e4m3fn", block_size: "128,128" }, 2],
  ["MXFP8", { dtype: "mxfp8" }, 1, 8],
  ["NVFP4", { dtype: "nvfp4" }, 1, 8],
  ["MXFP4", { dtype: "mxfp4" }, 1, 8],
];

let comparedFile = null;

const elementCount = ({ shape }) => shape.reduce((a, b) => a * b, 1);

async function tryScheme(file, [label, parameters, , scaleBits = 32]) {
  const path = address(["quantize"], { ...parameters, report: true, format: "safetensors" });
  const { values, scale, global_scale, __metadata__: metadata } = await readHeader(await request(path, { method: "POST", body: file }));
  if (elementCount(values) === 0) throw new Refusal(0, `${file.name} holds no values, so there is nothing to compare.`);
  const codeBits = Number(metadata.num_bits);
  const groupBits = scaleBits + (metadata.symmetric === "true" ? 0 : codeBits);
  return {
    label,
    shape: values.shape,
    bits: codeBits + (groupBits * elementCount(scale) + (global_scale ? 32 : 0)) / elementCount(values),
    report: JSON.parse(metadata.report),
    // Without -g, curl takes brackets and braces in a file's name for a pattern.
    curl: curlLine(path, /[[\]{}]/.test(file.name) ? "-g -T" : "-T", shellWord(file.name), "-o codes.safetensors"),
  };
}

async function comparisonCard(file) {
  const results = [await tryScheme(file, SCHEMES[0])];
  const { shape } = results[0];
  for (const scheme of SCHEMES.slice(1)) if (scheme[2] <= shape.length) results.push(await tryScheme(file, scheme));

  const best = largest(results.map(({ report }) => report.sqnr_db));
  const rows = results.map(({ label, bits, report, curl }) => [
    label,
    bits.toFixed(2),
    decimal(report.max_abs),
    decibels(report.sqnr_db),
    bar(report.sqnr_db === null ? 1 : report.sqnr_db / best),
    copyButton(curl, "Copy curl"),
  ]);
  return card(
    `${file.name}: ${shape.join(" × ") || "a scalar"}`,
    table(["Scheme", "Bits", minor("Largest error"), "SQNR", minor(""), ""], rows),
    muted("Bits are per value, scales included. A higher SQNR is better: 6 dB halves the error."),
  );
}

function compare(file) {
  comparedFile = file;
  if (location.hash === "#/compare") showView();
  else location.hash = "#/compare";
}

async function compareView() {
  const picker = html("input", { type: "file", "aria-label": "Tensor file" });
  picker.addEventListener("change", () => picker.files[0] && compare(picker.files[0]));
  const outcome = html("div");
  if (comparedFile) {
    outcome.append(muted(`Quantizing ${comparedFile.name}…`));
    comparisonCard(comparedFile)
      .catch((error) => card("", problem(error.message)))
      .then((result) => outcome.replaceChildren(result));
  }
  return [
    html("div", {}, html("h1", {}, "Compare schemes"), muted("See what each one loses. Nothing is stored.")),
    html("div", { class: "drop" }, "Drop a file with one tensor: .npy, .npz, safetensors, JSON or CSV", picker),
    outcome,
  ];
}
