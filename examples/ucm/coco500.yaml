# Everyday photos, to measure forgetting.
model: google/siglip-base-patch16-224
data:
  annotations: data/coco500/captions.json
  images: data/coco500/images
