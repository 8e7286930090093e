import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile

from siglip_eval.core.errors import InputError
from siglip_eval.data.image_decoding import convert_to_upright_rgb, decode_image, verify_image

NOISE = np.random.default_rng(0).integers(256, size=(40, 64, 3), dtype=np.uint8)


def encode_image(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def round_trip_pixels(image, kind="PNG", **options):
    return np.asarray(decode_image(encode_image(image, kind, **options)))


def build_cmyk_profile():
    """A printer whose inks are all neutral: each prints mid-grey, and all four black."""
    corners = [255, 128, 128] + [128, 128, 128] * 14 + [0, 128, 128]
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).ravel())
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity
    table += bytes(range(256)) * 4 + bytes(corners) + bytes(range(256)) * 3
    header = bytearray(128)
    header[8:24] = b"\x02\x10\x00\x00prtrCMYKLab "
    header[36:40] = b"acsp"
    header[68:80] = struct.pack(">3i", 63190, 65536, 54061)
    content = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    return struct.pack(">I", len(content)) + bytes(content[4:])


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (1, NOISE),
        (2, NOISE[:, ::-1]),
        (3, NOISE[::-1, ::-1]),
        (4, NOISE[::-1]),
        (5, NOISE.transpose(1, 0, 2)),
        (6, np.rot90(NOISE)),
        (7, NOISE[::-1, ::-1].transpose(1, 0, 2)),
        (8, np.rot90(NOISE, -1)),
    ],
)
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_every_exif_orientation_is_applied(orientation, stored, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(Image.fromarray(stored), kind, exif=exif)
    assert np.array_equal(decode_image(data), NOISE)
    assert np.array_equal(convert_to_upright_rgb(Image.open(io.BytesIO(data))), NOISE)


@pytest.mark.parametrize("tag", [0x011A, 0x0128], ids=["resolution", "its unit"])
def test_orientation_is_applied_despite_a_mistyped_exif_tag(tag):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", tag, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    decoded = decode_image(encode_image(Image.fromarray(np.rot90(NOISE)), exif=exif))
    assert np.array_equal(decoded, NOISE)
    assert np.array_equal(convert_to_upright_rgb(decoded), NOISE)


def test_transparent_pixels_become_white():
    palette = Image.new("P", (2, 2))
    palette.putpalette([200, 0, 0])
    assert (round_trip_pixels(Image.new("RGBA", (2, 2), (200, 0, 0, 0))) == 255).all()
    assert (round_trip_pixels(Image.new("LA", (2, 2), (0, 0))) == 255).all()
    assert (round_trip_pixels(palette, transparency=0) == 255).all()
    assert (
        round_trip_pixels(Image.new("RGB", (2, 2), (9, 8, 7)), transparency=(9, 8, 7)) == 255
    ).all()
    assert round_trip_pixels(Image.new("RGBA", (2, 2), (255, 0, 0, 128)))[0, 0].tolist() == [
        255,
        127,
        127,
    ]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_not_clipped(kind):
    grayscale = Image.fromarray(np.array([[0, 257, 32896, 65535]], np.uint16))
    assert round_trip_pixels(grayscale, kind)[0, :, 0].tolist() == [0, 1, 128, 255]


def test_floats_outside_the_unit_range_are_rejected():
    assert round_trip_pixels(Image.new("F", (1, 1), 0.2), "TIFF")[0, 0, 0] == 51
    with pytest.raises(InputError, match="white is unknown"):
        round_trip_pixels(Image.new("F", (1, 1), 900.0), "TIFF")


def test_icc_profile_is_applied_only_to_cmyk():
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert np.allclose(round_trip_pixels(cyan, "JPEG"), [0, 255, 255], atol=2)
    assert np.allclose(round_trip_pixels(cyan, "JPEG", icc_profile=srgb), [0, 255, 255], atol=2)
    # L* = 50 is 119 in sRGB.
    assert np.allclose(
        round_trip_pixels(cyan, "JPEG", icc_profile=build_cmyk_profile()), 119, atol=3
    )
    assert np.array_equal(
        round_trip_pixels(Image.fromarray(NOISE), icc_profile=build_cmyk_profile()), NOISE
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("check", [decode_image, verify_image])
def test_a_truncated_file_is_rejected(kind, check):
    data = encode_image(Image.fromarray(NOISE), kind)
    check(data)
    with pytest.raises(InputError, match=r"cut off|not a readable"):
        check(data[: len(data) * 2 // 3])


def test_a_truncated_file_is_rejected_despite_load_truncated_images(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(InputError, match="cut off"):
        decode_image(encode_image(Image.fromarray(NOISE), "JPEG")[:1200])
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("side", [13_200, 60_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_oversized_image_is_rejected_from_its_header(side):
    data = bytearray(encode_image(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(InputError, match="more than 170,000,000 pixels"):
        decode_image(bytes(data))


def test_real_orientation_photos_agree(real_data):
    photos = sorted((real_data / "formats/exif").glob("*.jpg"))
    small = np.array([decode_image(path.read_bytes()).reduce(40) for path in photos], float)
    assert len(photos) == 8
    assert np.abs(small - small[0]).mean((1, 2, 3)).max() < 3


def test_pngsuite_decodes_alike_interlaced_or_not(real_data):
    directory = real_data / "formats/pngsuite/png"
    decoded = {
        path.stem: np.asarray(decode_image(path.read_bytes())) for path in directory.iterdir()
    }
    assert len(decoded) > 150
    for name in (name for name in decoded if name.startswith("basi")):
        assert np.array_equal(decoded[name], decoded[name.replace("basi", "basn")])
    assert 60 < decoded["basn0g16"].mean() < 200
    # These pictures are all transparent in the corner, each by another mechanism.
    for name in (name for name in decoded if name.startswith("tb")):
        assert decoded[name][0, 0].tolist() == [255, 255, 255], name
