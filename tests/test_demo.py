"""`kernfold demo`: the transport, the pictures and the printed figures."""

import functools
import re
import sys

import numpy as np
import pytest
from rich import filesize

import kernfold as kf
from kernfold._cli import demo, pictures

Image = pytest.importorskip("PIL.Image")


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(demo, "SAMPLE", 600)


@pytest.fixture
def save(tmp_path):
    def save(name, image, **options):
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(tmp_path / name, **options)
        return tmp_path / name

    return save


def noise(height, width, low=0, high=256, seed=0):
    colours = np.random.default_rng(seed).integers(low, high, (height, width, 3), np.uint8)
    return np.dstack([colours, np.full((height, width), 255, np.uint8)])


def cloud(size, seed):
    rng = np.random.default_rng(seed)
    return demo.Cloud(rng.random((size, 3), np.float32) ** (1 + seed), rng.dirichlet(np.full(size, 2)))


def dense_map(x, a, y, b, epsilon):
    """Sinkhorn's matrix scaling in float64, to convergence."""
    kernel = np.exp(-((x.astype(float)[:, None] - y) ** 2).sum(-1) / epsilon)
    v = np.ones(len(y))
    for _ in range(2000):
        u = a / (kernel @ v)
        v = b / (kernel.T @ u)
    plan = u[:, None] * kernel * v
    np.testing.assert_allclose(plan.sum(1), a, rtol=1e-8)
    return plan @ y / a[:, None]


def recolour(before, colours, gpu_way=False):
    clouds = demo.palette(before), demo.palette(colours)
    fitted = [cloud if gpu_way else cloud.sample(demo.SAMPLE) for cloud in clouds]
    return demo.recolour(before, clouds[0], *fitted, gpu_way, lambda fraction: None)


def panels(path):
    """The before and after panels of a written sheet, with any margin."""
    sheet = np.asarray(Image.open(path))
    paper = (sheet == sheet[0, 0]).all(-1)
    gap = int(paper.all(0).argmin()) if sheet.shape[1] > 800 else 8
    width = (sheet.shape[1] - 4 * gap) // 3
    return sheet[gap : -4 * gap, gap : gap + width], sheet[gap : -4 * gap, -gap - width : -gap]


def test_the_map_is_that_of_dense_sinkhorn(monkeypatch):
    monkeypatch.setattr(kf, "sinkhorn", functools.partial(kf.sinkhorn, atol=1e-5))
    source, target = cloud(150, 0), cloud(211, 1)
    moved = demo.barycentric_map(source.points, target, demo.fit(source, target).g)
    np.testing.assert_allclose(moved, dense_map(*source, *target, demo.EPSILON), atol=1e-4)


def test_sample_follows_the_masses():
    whole = cloud(5000, 1)
    sample = whole.sample(1000)
    assert sample.size <= 1000
    assert sample.masses.sum() == pytest.approx(1)
    np.testing.assert_allclose(sample.masses @ sample.points, whole.masses @ whole.points, atol=0.03)


def test_merged_colours_equal_one_point_for_each_pixel():
    before, colours = noise(20, 20) // 60 * 60, noise(15, 20, seed=1) // 50 * 30
    before[..., 3] = colours[..., 3] = 255
    after, work = recolour(before, colours, gpu_way=True)
    x, y = before[..., :3].reshape(-1, 3) / 255, colours[..., :3].reshape(-1, 3) / 255
    expected = dense_map(x, np.full(400, 1 / 400), y, np.full(300, 1 / 300), demo.EPSILON)
    np.testing.assert_allclose(after[..., :3].reshape(-1, 3), 255 * expected, atol=0.6)
    assert sorted(work.largest) == sorted([len(np.unique(x, axis=0)), len(np.unique(y, axis=0))])


def test_there_is_one_iteration_when_over_budget(monkeypatch):
    monkeypatch.setattr(demo, "MOST_PAIRS", 1)
    assert demo.fit(cloud(900, 0), cloud(800, 1)).iterations == 1


def test_many_colours_go_through_the_lattice(monkeypatch):
    before, colours = noise(420, 420), noise(30, 30, 60, 200, seed=1)
    colours[..., 0] //= 2
    before[..., 3] = np.arange(420) % 255 + 1
    bounded, work = recolour(before, colours)
    assert work.largest[0] == demo.LATTICE**3
    monkeypatch.setattr(demo, "LATTICE", 256)
    exact, work = recolour(before, colours)
    assert work.largest[0] == demo.palette(before).size
    np.testing.assert_allclose(bounded.astype(int), exact, atol=1)
    np.testing.assert_array_equal(bounded[..., 3], before[..., 3])


def test_examples(tmp_path, capsys):
    pytest.importorskip("sklearn")
    demo.run(None, None, tmp_path / "out.png")

    source, target = map(pictures.read, pictures.examples())
    before, after = panels(tmp_path / "out.png")
    np.testing.assert_array_equal(before, source)
    np.testing.assert_allclose(after.mean((0, 1)), target.mean((0, 1)), atol=4)
    np.testing.assert_allclose(after.std((0, 1)), target.std((0, 1)), atol=10)

    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert any(device.name in printed.out for device in kf.devices())
    rate, pairs, seconds = map(float, re.search(r"(\S+) pairs a second \((\S+) pairs in (\S+) s", printed.out).groups())
    clouds = demo.palette(source), demo.palette(target)
    fitted, columns = (cloud.sample(demo.SAMPLE).size for cloud in clouds)
    rows, iterations = clouds[0].size, int(re.search(r"(\d+) iterations", printed.out)[1])
    assert pairs == pytest.approx((2 * iterations * fitted + rows) * columns, rel=0.01)
    assert pairs / rate == pytest.approx(seconds, rel=0.02, abs=0.01)
    shapes = f"{rows:,} x {columns:,}", f"{columns:,} x {rows:,}"
    assert any(f"{shape} in float32, {filesize.decimal(4 * rows * columns)}" in printed.out for shape in shapes)


def test_transparent_pixels_carry_no_mass_and_stay_transparent(save, tmp_path):
    source, target = noise(128, 256) // 32 * 32, noise(20, 20, 100, 140)
    source[..., 3] = np.arange(256).clip(100) - 100
    target[:10] = 255, 0, 0, 0
    demo.run(save("a.png", source), save("b.png", target), tmp_path / "one.png")
    source[:, :100, :3] = 255
    demo.run(save("a.png", source), save("b.png", target[10:]), tmp_path / "two.png")
    one, two = panels(tmp_path / "one.png")[1], panels(tmp_path / "two.png")[1]
    np.testing.assert_array_equal(one[..., 3], source[..., 3])
    np.testing.assert_array_equal(one[:, 101:], two[:, 101:])
    np.testing.assert_allclose(one[:, 101:, :3].mean((0, 1)), 120, atol=3)


@pytest.mark.parametrize("shape", [(1, 1), (1, 700), (700, 1), (100, 100)])
def test_single_colour_target_gives_that_colour(shape, save, tmp_path):
    target = save("b.png", Image.new("RGB", shape, (10, 200, 90)))
    demo.run(save("a.png", noise(*shape)), target, tmp_path / "out.png")
    with Image.open(tmp_path / "out.png") as sheet:
        last_third = np.asarray(sheet)[:, 2 * sheet.width // 3 :]
    assert (last_third == (10, 200, 90, 255)).all(-1).sum() >= shape[0] * shape[1]


def test_single_colour_source_takes_the_mean():
    colours = noise(20, 20, 50, 150)
    after, _ = recolour(np.full((3, 3, 4), 255, np.uint8), colours)
    np.testing.assert_allclose(after[1, 1], colours.mean((0, 1)), atol=0.6)


def test_smoothing_removes_blotches_and_keeps_edges():
    before = noise(200, 200, 100, 102)
    before[:, 100:, :3] += 100
    after = before.copy()
    after[..., :3] = before[..., :3] // 2 + before[..., :3] % 2 * 40
    smooth = pictures.smooth_change(before, after)[..., :3]
    assert smooth[:, :80].std() < after[:, :80, :3].std() / 5
    assert smooth[:, 100].mean() - smooth[:, 99].mean() == pytest.approx(50, abs=3)


@pytest.mark.parametrize(("mode", "suffix"), [("L", "png"), ("LA", "png"), ("P", "gif"), ("CMYK", "tif"), ("1", "png")])
def test_modes_are_read_as_rgba(mode, suffix, save):
    grey = np.array([[0, 255, 0]] if mode == "1" else [[0, 255, 102]], np.uint8)
    pixels = pictures.read(save(f"a.{suffix}", Image.fromarray(grey).convert(mode)))
    np.testing.assert_array_equal(pixels, np.dstack([grey, grey, grey, np.full_like(grey, 255)]))


@pytest.mark.parametrize(
    ("name", "dtype", "white"), [("a.png", "uint16", 65535), ("a.tif", "int32", 65535), ("a.tif", "float32", 1)]
)
def test_deep_grey_is_scaled(name, dtype, white, save):
    pixels = pictures.read(save(name, (np.array([[0, 0.2, 1]]) * white).astype(dtype)))
    assert pixels[0].tolist() == [[0, 0, 0, 255], [51, 51, 51, 255], [255] * 4]


def test_palette_transparency(save):
    image = Image.fromarray(np.array([[0, 9]], np.uint8)).convert("P")
    assert pictures.read(save("a.png", image, transparency=9))[0, :, 3].tolist() == [255, 0]


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_rotation(suffix, save):
    pixels, exif = noise(4, 6), Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(pictures.read(save(f"a.{suffix}", pixels, exif=exif)), np.rot90(pixels, -1))


def test_damaged_colour_profile_is_ignored(save):
    np.testing.assert_array_equal(pictures.read(save("a.png", noise(4, 6), icc_profile=b"nonsense")), noise(4, 6))


@pytest.mark.parametrize(
    ("source", "target", "out", "message"),
    [
        ("missing.png", "good.png", "out.png", "Cannot read .*missing.png"),
        ("good.png", "text.png", "out.png", "text.png: it is not a picture"),
        ("cut.png", "good.png", "out.png", "Cannot read .*cut.png"),
        ("clear.png", "good.png", "out.png", "fully transparent"),
        ("good.png", "clear.png", "out.png", "fully transparent"),
        ("good.png", None, "out.png", "two pictures"),
        ("good.png", "good.png", "no/out.png", "Cannot write"),
        ("good.png", "good.png", ".", "Cannot write"),
        ("good.png", "good.png", "good.png", "one of the two pictures"),
    ],
)
def test_bad_files_fail_before_any_work(source, target, out, message, save, tmp_path, monkeypatch):
    (tmp_path / "cut.png").write_bytes(save("good.png", noise(30, 30)).read_bytes()[:500])
    (tmp_path / "text.png").write_text("not a picture")
    save("clear.png", Image.new("RGBA", (3, 3)))
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.delattr(demo, "fit")
    with pytest.raises(kf.ValidationError, match=message):
        demo.run(tmp_path / source, target and tmp_path / target, tmp_path / out)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize("module", ["PIL", "sklearn"])
def test_missing_extra_says_what_to_install(module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(kf.KernfoldError, match=re.escape('pip install ".[demo]"')):
        demo.run(None, None, tmp_path / "out.png")
