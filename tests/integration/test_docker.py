"""The Dockerfiles' own steps, carried out in a scratch folder that stands for an image's root."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from string import Template

import httpx
import numpy as np
import pytest

from tests.support.paths import REPOSITORY_ROOT
from tests.support.serve_helpers import TOKEN, post_json, read_as_base64

# These need root, and change the system rather than the environment.
PRIVILEGED = ("apt-get ", "useradd ")


class Image:
    def __init__(self, name, root):
        self.root, self.settings = root, {}
        (root / "bin").mkdir()
        (root / "bin/python").symlink_to(Path(sys.executable).resolve())
        # Only the settings by which pip finds its index come from outside.
        outside = re.compile(r"PIP_.*|.*_PROXY|SSL_CERT_.*|REQUESTS_CA_BUNDLE|HOME", re.IGNORECASE)
        self.environment = {
            key: value for key, value in os.environ.items() if outside.fullmatch(key)
        }
        self.environment["PATH"] = f"{root / 'bin'}:{os.defpath}"
        for line in (
            (REPOSITORY_ROOT / "docker" / name).read_text().replace("\\\n", "").splitlines()
        ):
            if line and not line.startswith("#"):
                self.carry_out(
                    *re.sub(r"/(opt/venv|src|model)\b", rf"{root}\g<0>", line).split(" ", 1)
                )

    def carry_out(self, instruction, rest):
        if instruction == "ENV":
            pairs = Template(rest).substitute(self.environment).split()
            self.environment |= dict(pair.split("=", 1) for pair in pairs)
        elif instruction == "COPY" and rest.startswith("--from"):
            # Nothing else of the first stage reaches the second.
            assert rest.split()[1:] == [f"{self.root}/opt/venv"] * 2
            shutil.rmtree(self.root / "src")
        elif instruction == "COPY":
            *sources, target = rest.split()
            for source in sources:
                assert f"!{source}" in (REPOSITORY_ROOT / ".dockerignore").read_text().split()
                if (REPOSITORY_ROOT / source).is_dir():
                    shutil.copytree(
                        REPOSITORY_ROOT / source, target, ignore=lambda *_: ["__pycache__"]
                    )
                else:
                    Path(target).mkdir(exist_ok=True)
                    shutil.copy(REPOSITORY_ROOT / source, target)
        elif instruction == "RUN" and not rest.startswith(PRIVILEGED):
            finished = self.run(["sh", "-c", rest])
            assert finished.returncode == 0, finished.stdout + finished.stderr
        else:
            self.settings[instruction] = rest

    def command(self, instruction):
        return json.loads("[" + self.settings[instruction].partition("[")[2])

    def run(self, command):
        return subprocess.run(
            command, env=self.environment, cwd=self.root, capture_output=True, text=True
        )


def test_the_serving_image_installs_and_serves_without_torch(tiny_package, gallery, tmp_path):
    image = Image("serve.Dockerfile", tmp_path)
    assert int(image.settings["USER"]) > 0
    for absent in ("torch", "transformers", "pip"):
        assert "No module" in image.run(["python", "-c", f"import {absent}"]).stderr
    shutil.copytree(tiny_package, tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    image.environment |= {"SIGLIP_LISTEN_PORT": str(port), "HOME": str(tmp_path)}
    start = image.command("ENTRYPOINT") + image.command("CMD")
    assert "needs a token" in image.run(start).stderr
    assert image.run(image.command("HEALTHCHECK")).returncode == 1

    image.environment["SIGLIP_TOKEN"] = TOKEN
    start += ["--variant", "int8", "--index", gallery.index, "--host", "127.0.0.1"]
    with subprocess.Popen(
        start, env=image.environment, cwd=tmp_path, stdout=subprocess.PIPE
    ) as service:
        try:
            assert any(b"canaries passed" in line for line in service.stdout)
            headers, url = {"Authorization": f"Bearer {TOKEN}"}, f"http://127.0.0.1:{port}"
            with httpx.Client(
                base_url=url, headers=headers, trust_env=False, timeout=None
            ) as client:
                images = [read_as_base64(gallery.paths[0])]
                given = post_json(client, "/embed", images=images)["images"]
                assert np.array(given) == pytest.approx(gallery.vectors[:1], abs=1e-5)
                assert post_json(client, "/search", text="a", thumbnails=True)["results"][0][
                    "thumbnail"
                ]
                assert post_json(client, "/classify", images=images, labels=["a", "b"])["results"]
                assert "Image search" in client.get("/").text
            assert image.run(image.command("HEALTHCHECK")).returncode == 0
        finally:
            service.terminate()
    assert service.returncode == -signal.SIGTERM


@pytest.mark.verify
def test_the_training_image_installs_and_checks_its_loss(tmp_path):
    image = Image("train.Dockerfile", tmp_path)
    assert int(image.settings["USER"]) > 0
    for command in (image.command("CMD"), ["siglip-train", "check"]):
        finished = image.run(command)
        assert finished.returncode == 0, finished.stderr
