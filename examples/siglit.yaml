# Locked-image tuning: train a small text model against a frozen DINOv2, in minutes on two cores.
# Point `data` at Flickr8k or your own pairs, then:
#   siglip-train run examples/siglit.yaml --out runs/siglit
model:
  image: {backbone: facebook/dinov2-small, mode: frozen, pooling: cls+mean}
  text: {backbone: sentence-transformers/all-MiniLM-L6-v2}
  squash: true
data: {annotations: flickr/Flickr8k.token.txt, images: flickr/images}
captions_per_image: all
recipe:
  epochs: 8
  batch_size: 100
  lr: 3e-3       # the projection, scale and bias
  text_lr: 1e-4
  # A short run cannot move these far, so they start near where they would end.
  scale: 20
  bias: -6
