"""No request body makes the service fail."""

import asyncio
import base64
from contextlib import closing
from pathlib import Path

import httpx

from siglip_eval import InputError, update_index
from siglip_eval.serve.app import create_app
from siglip_eval.serve.limits import Limits
from siglip_eval.serve.service import Service
from tests.support.data_samples import create_named_png, write_sample_file, write_sample_images

IMAGE = base64.b64encode(create_named_png("a.png")).decode()
BODIES = {
    "embed": {"texts": ["a"], "images": [IMAGE], "encoding_format": "base64", "model": "m"},
    "v1/embeddings": {"input": ["a"], "dimensions": 32, "user": "u"},
    "search": {"text": "a", "k": 2, "thumbnails": True},
    "match": {"texts": ["a"], "images": [IMAGE], "direction": "image_to_text"},
    "classify": {"images": [IMAGE], "labels": ["a", "b"], "templates": ["a {c}"]},
}


def test_bodies(fuzz, tiny_package):
    def post():
        body, headers = Path("body.json").read_bytes(), {"Content-Type": "application/json"}
        answer = loop.run(client.post(route, content=body, headers=headers))
        assert answer.status_code < 500 and "NaN" not in answer.text
        if answer.is_error:
            raise InputError(answer.json()["error"]["message"])

    update_index("index", write_sample_images(Path("images")), model=tiny_package)
    service = Service(tiny_package, None, Path("index"), None, Limits())
    transport = httpx.ASGITransport(create_app(service, None))
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost/")
    with asyncio.Runner() as loop, closing(service.engine.batcher):
        for route, body in BODIES.items():  # noqa: B007
            write_sample_file(Path("body.json"), body)
            fuzz(post, "body.json", rounds=40)
