# The base of the Flickr studies: a small new text tower is trained against a frozen DINOv2.
# DINOv2 never saw text or either objective, so its features favour neither.
model:
  preset: tiny
  image: {backbone: facebook/dinov2-small, mode: frozen, pooling: cls+mean}
  squash: true
  # This trains the vocabulary on the captions, as the documented results did. Remove it for
  # private captions, or the model's tokenizer files will contain their words.
  vocabulary_size: 2000
  text_length: 20
data: {annotations: flickr/Flickr8k.token.txt, images: flickr/images}
recipe: {steps: 300, batch_size: 256}
evaluate_every: 75
precision: bfloat16
runtime: {workers: 0}
