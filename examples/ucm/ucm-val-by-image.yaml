# The same pool as ucm-val.yaml, with each image taken as independent.
model: google/siglip-base-patch16-224
data:
  annotations: data/ucm/dataset.json
  images: data/ucm/images
  split: val
