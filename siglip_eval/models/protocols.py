"""The interface through which any image-text model can be scored and calibrated."""

from typing import Any, Protocol, runtime_checkable

from PIL import Image


@runtime_checkable
class EncoderProtocol(Protocol):
    """An image-text model. It need not inherit from this class.

    Both methods return an array, a torch tensor or nested lists of shape (len(inputs), width).
    The rows need not be normalized. These members are optional:

    - `identity`: a string or JSON value that changes whenever the vectors would. It keys the
      embedding cache and binds thresholds to the model. Without it, nothing is cached.
    - `name`: the model's name in reports. Default: the class name.
    - `log_scale` and `bias`: the logit is `exp(log_scale) * cosine + bias`.
    - `count_truncated(texts)`: the number of `texts` that exceed the model's context length.
    """

    def encode_images(self, images: list[Image.Image], /) -> Any:
        """Embed images.

        Args:
            images: Upright RGB images at full resolution.

        Returns:
            An embedding for each image.
        """

    def encode_texts(self, texts: list[str], /) -> Any:
        """Embed texts.

        Args:
            texts: The texts, spelled as in the data.

        Returns:
            An embedding for each text.
        """
