// SVG charts. A chart is redrawn when its width changes, since scaling it would scale its text too.

const CHART = { height: 260, left: 58, right: 16, top: 10, bottom: 42 };

function ticks(low, high, count, wholeOnly) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(wholeOnly ? 1 : 0, power * [1, 2, 5, 10].find((factor) => power * factor >= rough));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

function linearScale({ low, high }, from, to) {
  return (value) => from + ((value - low) / (high - low)) * (to - from);
}

// An axis is { low, high, title?, wholeOnly?, label? }.
// `draw` gets two functions that map x and y values to pixels, and the plot's width in pixels.
function chart(description, xAxis, yAxis, draw) {
  const [across, up] = [xAxis, yAxis].map((axis) => {
    const margin = axis.high > axis.low ? 0 : Math.abs(axis.low) / 2 || 1;
    return { label: decimal, ...axis, low: axis.low - margin, high: axis.high + margin };
  });
  const holder = html("div", { class: "chart" });
  holder.style.height = `${CHART.height}px`;
  new ResizeObserver(() => {
    const width = holder.clientWidth;
    const [right, floor] = [width - CHART.right, CHART.height - CHART.bottom];
    if (right <= CHART.left) return;
    const x = linearScale(across, CHART.left, right);
    const y = linearScale(up, floor, CHART.top);
    const text = (at, height, anchor, words) => svg("text", { x: at, y: height, "text-anchor": anchor }, words);
    const rows = ticks(up.low, up.high, 6, up.wholeOnly).flatMap((value) => [
      svg("line", { class: "grid", x1: CHART.left, x2: right, y1: y(value), y2: y(value) }),
      text(CHART.left - 8, y(value) + 4, "end", up.label(value)),
    ]);
    const columns = ticks(across.low, across.high, Math.max(3, width / 90), across.wholeOnly).map((value) =>
      text(x(value), floor + 17, "middle", across.label(value)),
    );
    const title = text((CHART.left + right) / 2, floor + 36, "middle", across.title);
    const attributes = { width, height: CHART.height, role: "img", "aria-label": description };
    holder.replaceChildren(svg("svg", attributes, rows, columns, title, draw(x, y, right - CHART.left)));
  }).observe(holder);
  return holder;
}

const rectangle = (left, right, bottom, top) => `M${left} ${bottom}V${top}H${right}V${bottom}Z`;

// The daemon's buckets are wider the further they are from zero, but the chart needs bins of equal width.
// Each bucket's count is divided among the bins that it overlaps, in proportion to the overlap.
function equalBins({ low, high, counts, zeros }, min, max, binCount) {
  const bins = new Array(binCount).fill(0);
  const position = (value) => Math.min(binCount - 1e-9, Math.max(0, ((value - min) / (max - min)) * binCount));
  bins[Math.floor(position(0))] += zeros;
  counts.forEach((count, i) => {
    const [from, to] = [position(low[i]), position(high[i])];
    for (let bin = Math.floor(from); bin <= Math.floor(to); bin++)
      bins[bin] += to > from ? (count * (Math.min(to, bin + 1) - Math.max(from, bin))) / (to - from) : count;
  });
  return bins;
}

function histogramChart({ histogram, min, max, observed_amax }, thresholds) {
  const low = min < 0 ? -observed_amax : 0;
  const high = max > 0 || min >= 0 ? observed_amax || 1 : 0;
  const bins = equalBins(histogram, low, high, 160);
  const binWidth = (high - low) / bins.length;
  // Counts are on a logarithmic scale. On a linear one the tails, where the thresholds lie, would be invisible.
  const label = (power) => `${10 ** (power % 3)}${["", "k", "M", "G", "T", "P"][Math.floor(power / 3)]}`;
  const counts = { low: -0.3, high: Math.log10(Math.max(10, largest(bins))), wholeOnly: true, label };
  const values = { low, high, title: "value" };
  return chart("Histogram of the values, with each method's threshold", values, counts, (x, y) => {
    const bars = bins.map((count, i) => {
      const top = y(Math.log10(Math.max(count, 1)));
      return count > 0 ? rectangle(x(low + i * binWidth), x(low + (i + 1) * binWidth), y(counts.low), top) : "";
    });
    const marks = thresholds.flatMap(({ method, amax }) =>
      [-amax, amax]
        .filter((at) => at >= low && at <= high)
        .map((at) => svg("path", { class: `threshold ${method}`, d: `M${x(at)} ${y(counts.low)}V${y(counts.high)}` })),
    );
    return [svg("path", { class: "area", d: bars.join("") }), ...marks];
  });
}

// Splits `values` into at most `most` runs of neighbours, so that a chart never has more marks than pixels.
// Each run is returned as [its first index, its values].
function runsOf(values, most) {
  const length = Math.ceil(values.length / most);
  const count = Math.ceil(values.length / length);
  return Array.from({ length: count }, (_, i) => [i * length, values.slice(i * length, (i + 1) * length)]);
}

function channelChart(mins, maxes) {
  const channels = { low: -0.5, high: mins.length - 0.5, wholeOnly: true, title: "channel", label: whole };
  const values = { low: Math.min(0, least(mins)), high: Math.max(0, largest(maxes)) };
  return chart("The range of each channel", channels, values, (x, y, width) => {
    const gap = mins.length < width / 4 ? 0.12 : 0;
    const bars = runsOf(mins, width).map(([first, run]) => {
      const top = y(largest(maxes.slice(first, first + run.length)));
      const bottom = Math.max(y(least(run)), top + 1);
      return rectangle(x(first - 0.5 + gap), x(first + run.length - 0.5 - gap), bottom, top);
    });
    return svg("path", { class: "area", d: bars.join("") });
  });
}

function historyChart(amaxs) {
  const batches = { low: 1, high: amaxs.length, wholeOnly: true, title: "batch", label: whole };
  return chart("The largest magnitude of each batch", batches, { low: 0, high: largest(amaxs) }, (x, y, width) => {
    const points = runsOf(amaxs, width).map(([first, run]) => `${x(first + 1)} ${y(largest(run))}`);
    return svg("path", { class: "trace", d: `M${points.join("L")}h0` });
  });
}
