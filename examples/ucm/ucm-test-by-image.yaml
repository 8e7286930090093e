# The same pool as ucm-test.yaml, with each image taken as independent.
model: google/siglip-base-patch16-224
data:
  annotations: data/ucm/dataset.json
  images: data/ucm/images
  split: test
