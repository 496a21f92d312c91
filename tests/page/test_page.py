"""The page at /, in a real Chromium. With PAGE_SHOTS=folder, it also saves what it sees."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from playwright.sync_api import expect, sync_playwright
from support.daemon import npy
from support.wire import send_head

MARKUP = "<img src=x onerror=alert(1)>\"'&/%2F.."
RANDOM = np.random.default_rng(3)
ACTIVATIONS = RANDOM.standard_t(7, (24, 40_000)).astype(np.float32)
WEIGHT = (RANDOM.standard_normal((64, 256)) * RANDOM.lognormal(0, 0.7, (64, 1))).astype(np.float32)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        installed = shutil.which("chromium") or shutil.which("google-chrome")
        yield playwright.chromium.launch(executable_path=installed)


@pytest.fixture
def page(browser):
    context = browser.new_context(
        viewport={"width": 1200, "height": 800}, permissions=["clipboard-read", "clipboard-write"]
    )
    page = context.new_page()
    expect.set_options(timeout=60_000)
    page.errors = []
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("dialog", lambda dialog: page.errors.append("a script ran: " + dialog.message))
    page.on("request", lambda request: "//127.0.0.1:" in request.url or page.errors.append("fetched " + request.url))
    yield page
    context.close()
    assert page.errors == []


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(store="memory")


def check_both_widths(page, name):
    for label, width in [("narrow", 390), ("wide", 1200)]:
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_timeout(100)
        assert page.locator("html").evaluate("root => root.scrollWidth") == width
        if folder := os.environ.get("PAGE_SHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{label}.png"), full_page=True)


def cells(row):
    expect(row).to_be_visible()
    return row.get_by_role("cell").all_inner_texts()


def forgive_refusals(page, status):
    """Chromium logs every 4xx reply as an error, even one that the test caused on purpose."""
    assert page.errors and all(str(status) in error for error in page.errors)
    page.errors.clear()


def test_the_empty_page_shows_a_command_that_works(page, daemon):
    policy = page.goto(daemon.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    expect(page.get_by_role("heading", name="Nothing calibrated yet")).to_be_visible()
    check_both_widths(page, "empty")
    subprocess.run(page.locator("code").first.inner_text(), shell=True, check=True, capture_output=True)
    page.reload()
    expect(page.get_by_role("link", name="input")).to_be_visible()


def test_a_calibrated_session(page, daemon):
    for batch in ACTIVATIONS:
        daemon.post(
            "/calibrate", batch, session="encoder", name="layer.3/mlp", method="percentile", track_amax=True
        ).ok()
    daemon.post("/calibrate", WEIGHT, session="encoder", name="layer.3/attention", axis=0).ok()
    page.goto(daemon.url)

    page.get_by_role("link", name="layer.3/mlp").press("Enter")
    _, threshold, _, clipped, *_ = cells(page.get_by_role("row", name="percentile 99.99"))
    assert float(threshold) == pytest.approx(np.percentile(np.abs(ACTIVATIONS), 99.99), rel=0.003)
    assert float(clipped.rstrip("%")) == pytest.approx(0.01, rel=0.1)
    _, threshold, _, clipped, *_ = cells(page.get_by_role("row", name="entropy"))
    assert float(clipped.rstrip("%")) == pytest.approx(100 * (np.abs(ACTIVATIONS) > float(threshold)).mean(), rel=0.15)
    expect(page.locator(".threshold")).to_have_count(8)
    expect(page.get_by_role("img", name="each batch")).to_be_visible()
    check_both_widths(page, "histogram")

    page.go_back()
    with page.expect_download() as download:
        page.get_by_role("button", name="State file").click()
    assert Path(download.value.path()).read_bytes() == daemon.get("/sessions/encoder/export", to="state").ok().body
    page.get_by_role("button", name="TensorRT").click()
    expect(page.get_by_role("alert")).to_contain_text("layer.3/attention")
    forgive_refusals(page, 409)

    page.get_by_role("button", name="Dark").click()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.get_by_role("link", name="layer.3/attention").click()
    expect(page.get_by_role("img", name="each channel")).to_be_visible()
    check_both_widths(page, "channels")


def test_calibrators_are_sorted_and_filtered_by_sqnr_and_left_out_of_an_export(page, daemon):
    x = ACTIVATIONS[0]
    for name, dtype in {"a0": "int8", "a[0],*": "int4", "fine": "int12"}.items():
        daemon.post("/calibrate", x, session="s", name=name, method="percentile", percentile=100, dtype=dtype).ok()
    daemon.post("/calibrate", x, session="s", name="extremes").ok()
    page.goto(daemon.url)
    names = page.locator("td:first-child")
    expect(names).to_have_text(["a0", "a[0],*", "extremes", "fine"])
    measured = daemon.post("/quantize", x.tolist(), report=True).json()["report"]["sqnr_db"]
    assert float(cells(page.get_by_role("row", name="a0"))[6].removesuffix(" dB")) == pytest.approx(measured, abs=0.2)

    page.get_by_label("Export a[0],*").uncheck()
    page.get_by_label("Lowest SQNR first").check()
    expect(names).to_have_text(["a[0],*", "a0", "fine", "extremes"])
    check_both_widths(page, "sqnr")
    page.get_by_label("SQNR below").fill("45")
    expect(names).to_have_text(["a[0],*", "a0"])
    expect(page.get_by_label("Export a[0],*")).not_to_be_checked()

    with page.expect_download() as download:
        page.get_by_role("button", name="ONNX Runtime").click()
    file = json.loads(Path(download.value.path()).read_text())
    assert (list(file["data"]), file["left_out"]) == (["a0", "extremes", "fine"], ["a[0],*"])
    expect(page.get_by_text("nodes_to_exclude")).to_be_visible()


def test_weights_are_ranked_by_error(page, daemon):
    spiked = WEIGHT.copy()
    spiked[:, 0] *= 30
    layers = {"a.weight": WEIGHT, "spiked.weight": spiked, "embed.weight": WEIGHT}
    daemon.post("/sessions/model/weights", safetensors.numpy.save(layers)).ok()
    daemon.post("/calibrate", WEIGHT, session="model", name="a.input").ok()
    page.goto(daemon.url)
    ranking = page.locator("section", has_text="Weights, by error").locator("td:first-child")
    expect(ranking).to_have_text(["spiked.weight", "a.weight", "embed.weight"])
    check_both_widths(page, "session")


def test_weights_with_a_calibrator_are_ranked_by_the_outputs_error(page, daemon):
    inputs = ACTIVATIONS[:, :16].repeat(16, 1)
    daemon.post("/calibrate", inputs, session="model", name="x", method="moments").ok()
    reports = {
        method: daemon.put(f"/sessions/model/weights/{method}", WEIGHT, method=method, calibrator="x").json()["report"]
        for method in ("gptq", "mse")
    }
    assert reports["gptq"]["sqnr_db"] < reports["mse"]["sqnr_db"]
    page.goto(daemon.url)
    ranking = page.locator("section", has_text="Weights, by error")
    expect(ranking.locator("td:first-child")).to_have_text(["mse", "gptq"])
    expect(ranking).to_contain_text(f"{reports['gptq']['output_sqnr_db']:.1f} dB in the output")
    page.get_by_role("link", name="x", exact=True).click()
    expect(page.get_by_text("24 rows of 256 inputs")).to_be_visible()


def test_a_solve_comes_and_goes_with_no_reload(page, start_daemon):
    daemon = start_daemon("--threads=1", "--kernels=scalar", store="memory")
    daemon.post("/calibrate", ACTIVATIONS[:, :6000], session="model", name="x", method="moments").ok()
    page.goto(daemon.url)
    page.get_by_role("link", name="Running calls").click()
    expect(page.get_by_text("Nothing is being solved")).to_be_visible()
    body = npy(np.ones((16_000, 6000), np.float16))
    solve = "PUT /sessions/model/weights/w?method=gptq&calibrator=x"
    with send_head(daemon, solve, f"Content-Length: {len(body)}", "X-Request-Id: mine") as connection:
        connection.sendall(body)
        expect(page.get_by_role("row", name="mine")).to_contain_text("%")
        check_both_widths(page, "calls")
    expect(page.get_by_text("Nothing is being solved")).to_be_visible()


def test_a_dropped_file_and_its_curl_line(page, daemon, tmp_path):
    (tmp_path / "it's a[0].npy").write_bytes(npy(WEIGHT))
    page.goto(daemon.url)
    dropped = page.evaluate_handle(
        """([name, bytes]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }""",
        ["it's a[0].npy", list(npy(WEIGHT))],
    )
    page.dispatch_event("main", "drop", {"dataTransfer": dropped})

    row = page.get_by_role("row", name="int8, first axis")
    scale = np.abs(WEIGHT).max(1, keepdims=True) / np.float32(127)
    codes = np.rint(WEIGHT / scale)
    assert cells(row)[3] == f"{10 * np.log10((WEIGHT**2).sum() / ((WEIGHT - codes * scale) ** 2).sum()):.1f} dB"
    rows, columns = WEIGHT.shape
    for name, bits, block, more in (("NVFP4", 4, 16, 32), ("MXFP4", 4, 32, 0), ("MXFP8", 8, 32, 0)):
        scales = rows * -(-columns // block)
        assert cells(page.get_by_role("row", name=name))[1] == f"{bits + (8 * scales + more) / WEIGHT.size:.2f}"
    expect(page.get_by_role("row", name="tiles of 128")).to_contain_text("dB")
    check_both_widths(page, "compare")

    row.get_by_role("button").click()
    expect(row.get_by_role("button")).to_have_text("Copied")
    subprocess.run(page.evaluate("navigator.clipboard.readText()"), shell=True, check=True, cwd=tmp_path)
    assert np.array_equal(safetensors.numpy.load_file(tmp_path / "codes.safetensors")["values"], codes)

    page.get_by_label("Tensor file").set_input_files({"name": "x.csv", "mimeType": "text/csv", "buffer": b"1,2\n3\n"})
    expect(page.get_by_role("alert")).to_contain_text("ragged")
    forgive_refusals(page, 400)
    page.get_by_label("Tensor file").set_input_files({"name": "x.json", "mimeType": "text/plain", "buffer": b"[]"})
    expect(page.get_by_role("alert")).to_contain_text("no values")


def test_a_token(page, start_daemon, tmp_path):
    token = "a-token-that-is-long-enough"
    (tmp_path / "tokens").write_text(token + "\n")
    daemon = start_daemon("--token-file", str(tmp_path / "tokens"))
    daemon.post("/calibrate", [1], session="guarded", headers={"Authorization": f"Bearer {token}"}).ok()
    page.goto(daemon.url)
    expect(page.get_by_role("heading", name="needs a token")).to_be_visible()

    page.get_by_label("Token").fill(f"\u201c{token}\u201d")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That token was not accepted")).to_be_visible()

    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    page.get_by_role("link", name="input").click()
    expect(page.locator("code")).to_contain_text("Bearer $TOKEN")
    assert token not in page.content()
    forgive_refusals(page, 401)


def test_a_token_that_may_only_read_some_sessions(page, start_daemon, tmp_path):
    (tmp_path / "tokens").write_text("owner\nguest access=read sessions=ours-*\n")
    daemon = start_daemon("--token-file", str(tmp_path / "tokens"))
    for session in ["hidden", "ours-1"]:
        daemon.post("/calibrate", [1], session=session, method="mse", headers={"Authorization": "Bearer owner"}).ok()
    page.goto(daemon.url)
    page.get_by_label("Token").fill("guest")
    page.keyboard.press("Enter")
    size = daemon.get("/sessions/ours-1", headers={"Authorization": "Bearer guest"}).json()["stored_bytes"]
    expect(page.locator("#sessions a")).to_have_text([f"ours-11 calibrator, {size} B"])
    with page.expect_download():
        page.get_by_role("button", name="State file").click()
    page.get_by_role("link", name="input").click()
    expect(page.locator("code")).to_contain_text("session=ours-1&name=input")
    page.get_by_role("link", name="Running calls").click()
    expect(page.get_by_text("Nothing is being solved")).to_be_visible()
    forgive_refusals(page, 401)


def test_names_stay_text(page, daemon):
    daemon.post("/calibrate", [0.0], session=MARKUP, name=MARKUP, method="mse", track_amax=True).ok()
    daemon.post("/sessions/w/weights", {"tensors": {MARKUP: WEIGHT}}).ok()
    page.goto(daemon.url)
    page.get_by_role("cell").get_by_role("link").click()
    expect(page.get_by_role("img", name="Histogram")).to_be_visible()
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    page.get_by_role("link", name="1 weight").click()
    expect(page.get_by_role("cell").first).to_have_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


def test_names_that_a_browser_cannot_ask_for(page, daemon):
    daemon.post("/calibrate", [1], session="..").ok()
    daemon.post("/calibrate", [1], session="...", name=".").ok()
    page.goto(daemon.url)
    expect(page.get_by_role("alert")).to_contain_text("--path-as-is")
    page.get_by_role("link", name="...").click()
    page.get_by_role("cell").get_by_role("link").click()
    expect(page.get_by_role("alert")).to_contain_text("--path-as-is")


def test_more_sessions_by_keyboard(page, daemon):
    for number in range(101):
        daemon.post("/sessions", session=f"s{number:03}").ok()
    page.goto(daemon.url)
    page.get_by_role("button", name="More").press("Enter")
    expect(page.get_by_role("link", name="s100")).to_be_focused()


def test_five_thousand_calibrators(page, daemon):
    daemon.post("/calibrate", {"session": "big", "tensors": {f"layer.{i}": [i] for i in range(5000)}}).ok()
    page.goto(daemon.url)
    expect(page.get_by_role("status")).to_have_text("100 of 5,000")
    page.get_by_role("button", name="Show more").click()
    expect(page.get_by_role("status")).to_have_text("600 of 5,000")
    page.get_by_label("Filter Calibrators").fill(".4321")
    assert cells(page.get_by_role("row", name="layer.4321"))[4] == "4321"
